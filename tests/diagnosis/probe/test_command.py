import multiprocessing
import sys

import pytest

from autoshim.cli import main
from autoshim.diagnosis.isolation.trial import Target, backend_of
from autoshim.diagnosis.isolation.worker import Worker
from autoshim.diagnosis.probe import measure, oracle
from autoshim.diagnosis.probe.output import Output
from autoshim.errors import AutoshimError
from autoshim.policy import reader, to_toml


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out missing/rules.toml", "rules.toml: cannot be written: No such file"),
        ("--out .", "it is a folder"),
        ("--out broken.toml", "broken.toml"),
        ("--out single.toml", "single.toml: cannot be added to"),
        ("--policy broken.toml", "broken.toml"),
        ("--results missing/results.jsonl", "results.jsonl: cannot be written"),
        ("--results same --out same", "name the same file"),
        ("--retry --results none.jsonl", "needs the --results file of an earlier run"),
        ("--bare --out rules.toml", "Use --no-builtin"),
        ("--columns float", "there is no column 'float'. Choose from: measure"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(arguments, message, tmp_path, monkeypatch, capsys):
    files = {"broken.toml": "[[rule]\n", "single.toml": '[rule]\nop = "add"\nroute = "cpu"\n'}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "WorkerPool", lambda *args: pytest.fail("the work began"))
    assert main(["probe", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text(encoding="utf-8") for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("arguments", ["--jobs 0", "--slice 2", "--seed -1", "--fail-under 101", "--timeout nan"])
def test_a_number_out_of_range_is_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["probe", *arguments.split()])
    assert f"{arguments.split()[0]}: must be" in capsys.readouterr().err


def test_new_rules_follow_what_the_file_says_already(tmp_path, backend):
    path = tmp_path / "rules.toml"
    mine = '# Mine, café.\n[[rule]]\nop = "add"\nroute = "cpu"\n'
    path.write_text(mine, encoding="utf-16")
    Output(path).write(backend, [to_toml({"op": "flip", "route": "reshape"})])
    assert path.read_text(encoding="utf-16").startswith(mine)
    assert [rule.route for rule in reader.read(path).rules] == ["cpu", "reshape"]


@pytest.mark.directml
def test_a_missing_expecttest_is_named(tmp_path, monkeypatch):
    (tmp_path / "expecttest.py").write_text("raise ModuleNotFoundError(name='expecttest')", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    with Worker() as worker, pytest.raises(AutoshimError, match=r"^PyTorch's .*: pip install expecttest$"):
        worker.call(oracle.catalogue)


@pytest.mark.directml
def test_a_device_that_is_not_there_is_named():
    target = Target("xpu:7")
    with target.worker() as worker, pytest.raises(AutoshimError, match=r"^the device xpu:7 cannot be used"):
        worker.call(backend_of, target)


@pytest.mark.directml
def test_a_bare_run_outlives_an_abort_and_misses_its_target(capsys):
    arguments = "--bare --ops flip var --columns negative-dim --samples 1 --jobs 1 --fail-under 1"
    assert main(["probe", *arguments.split()]) == 1
    printed = capsys.readouterr()
    cause = "an access violation" if sys.platform == "win32" else "SIGSEGV"
    assert f"flip: 1 of 1 fail\n  aborted: {cause}" in printed.out
    assert printed.out.splitlines()[-1].split()[:2] == ["all", "2"]
    assert "1 of the samples kill or hang the process" in printed.err
    assert not multiprocessing.active_children()
