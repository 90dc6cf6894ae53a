"""Packages that do not fit torch-directml are found from their metadata, and one command fixes them."""

import shutil
import sys
import sysconfig

import pytest
from packaging.version import Version
from support import python

from autoshim.diagnosis.commands import versions


def packages(**changed):
    """A sound installation, with some packages replaced by `"version; requirement"` or removed by None."""
    texts = {**versions.PINS, "torch": "2.4.1+cpu", **{name.replace("_", "-"): text for name, text in changed.items()}}
    parts = {name: text.split("; ", 1) for name, text in texts.items() if text}
    return {name: versions.Package(Version(version), needs) for name, (version, *needs) in parts.items()}


@pytest.mark.parametrize(
    "changed",
    [
        {},
        {"transformers": '5.13.1; torch>=2.4; extra == "torch"'},
        {"torchmetrics": '1.9.0; torch==2.8.0; extra == "typing"'},
        {"other": '1.0; torch>=2.8; sys_platform == "darwin"'},
        {"other": "1.0; torch >= = nonsense"},
        {"torch_directml": None, "torch": "2.13.0", "diffusers": "0.43.0; torch>=2.6"},
        {"torch_directml": None, "torch": None},
    ],
)
def test_what_fits_raises_no_alarm(changed):
    assert versions.problems(packages(**changed)) == []


@pytest.mark.parametrize(
    ("changed", "text", "requirement"),
    [
        ({"torch": "2.9.0"}, "torch is 2.9.0", "torch==2.4.1"),
        ({"torchvision": None}, "torchvision is missing", "torchvision==0.19.1"),
        ({"torch_directml": "0.2.0.dev230426"}, "autoshim needs 0.2.5", "torch-directml==0.2.5.dev240914"),
        ({"torchaudio": "2.11.0"}, "built for another torch", "torchaudio==2.4.1"),
        ({"transformers": '4.52.3; torch>=2.1; extra == "torch"'}, "cannot build a Llama", "transformers==4.53.0"),
        ({"xformers": "0.0.33; torch==2.9.0"}, "xformers 0.0.33 needs torch==2.9.0", " xformers"),
        ({"other": '1.0; torch<2.2; extra == "torch"'}, "needs torch<2.2", "other[torch]"),
    ],
)
def test_a_conflict_is_named_and_its_command_keeps_torch_pinned(changed, text, requirement):
    (problem,) = versions.problems(packages(**changed))
    command = versions.mend([problem], packages(**changed))
    assert text in problem.text
    assert requirement in command and "torch==2.4.1" in command and sys.executable in command


@pytest.mark.parametrize(("pip", "start"), [("25.0", "-m pip install"), (None, "uv pip install --python")])
def test_uv_is_advised_only_where_there_is_no_pip(pip, start, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(versions, "installed", lambda: packages(pip=pip))
    assert start in versions.pip_install("torch")


def test_setuptools_can_be_imported_after_a_command_is_advised():
    done = python(
        "-c", "from autoshim.diagnosis.commands import versions; versions.pip_install('torch'); import setuptools"
    )
    assert done.returncode == 0, done.stderr


def test_the_package_that_an_import_would_find_counts_and_damaged_ones_are_passed_over(tmp_path, monkeypatch):
    for name, metadata in {"Torch-9.0": b"Name: Torch\nVersion: 9.0\n", "a-1": b"", "b-1": b"Name: b\xff\n"}.items():
        (tmp_path / f"{name}.dist-info").mkdir()
        (tmp_path / f"{name}.dist-info" / "METADATA").write_bytes(metadata)
    monkeypatch.syspath_prepend(tmp_path)
    assert versions.installed()["torch"].version == Version("9.0")


@pytest.mark.parametrize(
    ("python", "platform", "advice"),
    [((3, 12), "win-amd64", "torch-directml=="), ((3, 13), "win-amd64", "3.12 -m venv"), ((3, 12), "win32", "64-bit")],
)
def test_a_python_for_which_there_is_no_plugin_is_told_so(python, platform, advice, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", python)
        patch.setattr(sysconfig, "get_platform", lambda: platform)
        steps = versions.get_directml()
    assert advice in steps[-1]


@pytest.mark.parametrize(
    ("changed", "line"),
    [
        ({"transformers": '5.20.2; torch>=2.6; extra == "torch"'}, "transformers 5.20.2"),
        ({"transformers": '5.14.1; torch>=2.4; extra == "torch"'}, "transformers 5.14.1"),
        ({"trl": "1.10.0"}, "trl 1.10.0"),
        ({"monai": "1.9.0; torch>=2.8,<3"}, "monai 1.9.0 (newer than the tested 1.6.2)"),
        ({"other": "1.0; torch>=2.5.1"}, "other 1.0 (not tested)"),
    ],
)
def test_a_library_that_wants_a_later_torch_is_sent_to_the_backports(changed, line):
    advice, listed = versions.about_backports(packages(**changed))
    assert "--backports" in advice and listed == line
    assert versions.problems(packages(**changed)) == []


def test_on_a_torch_without_backports_such_a_library_is_a_conflict():
    (problem,) = versions.problems(packages(torch_directml=None, torch="2.7.0", monai="1.6.2; torch>=2.8"))
    assert problem.text == "monai 1.6.2 needs torch>=2.8."


def test_python_3_10_has_tested_versions_of_its_own(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 10, 13))
        lines = versions.about_backports(packages(transformers="5.21.0"))
    assert lines[-1].endswith("the tested 5.20.2)")
