"""The options that need no device."""

import re

import pytest
from support import ROOT

import autoshim
from autoshim.cli import main


def test_the_version_is_the_changelogs_newest(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[1]
    assert capsys.readouterr().out == f"autoshim {newest}\n" == f"autoshim {autoshim.__version__}\n"


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        ("run --sample 5% a.py", "a number above 0 and at most 1"),
        ("run --sample nan a.py", "a number above 0 and at most 1"),
        ("debug --max-runs 0 a.py", "a whole number from 1"),
        ("probe --jobs 1.5", "a whole number from 1"),
        ("probe --seed=-1", "a whole number from 0 and at most 4294967295"),
        ("probe --fail-under 101", "a number above 0 and at most 100"),
    ],
)
def test_a_number_out_of_range_is_refused_with_the_range(command, wanted, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert f"must be {wanted}, not" in capsys.readouterr().err
