"""Installed outside the checkout, `autoshim run` finds its policies and does its job."""

import json
import os
import shutil
import sys

import pytest
from support import ROOT, python, script

pytestmark = pytest.mark.directml


def pip(*arguments):
    done = python("-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    assert done.returncode == 0, done.stderr


def built_wheel(folder):
    pip("wheel", ROOT, "--wheel-dir", folder)
    return next(folder.glob("autoshim-*.whl"))


def git_url(folder):
    if sys.platform == "win32" and not shutil.which("git.exe"):
        pytest.skip("pip needs Git for Windows.")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_installed_copy_runs_the_demo_and_a_script_that_would_abort(source, tmp_path):
    site = tmp_path / "site"
    pip("install", source(tmp_path), "--target", site)
    assert (site / "autoshim.pth").exists()
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": os.fspath(site)}}
    demo = python(shutil.copy(ROOT / "examples" / "frame_interpolation.py", tmp_path), **outside)
    assert "The same as on the CPU." in demo.stdout, demo.stderr

    program = script(
        tmp_path,
        """
        import autoshim, torch, torch_directml
        print(autoshim.__file__, torch.ones([2] * 6).to(torch_directml.device()).sum(1).mean().item())
        """,
    )
    (command,) = site.glob("bin/autoshim*")
    assert python("--version", executable=command, **outside).stdout.split()[0] == "autoshim"
    (entry_points,) = site.glob("autoshim-*.dist-info/entry_points.txt")
    assert "pyinstaller40" in entry_points.read_text(encoding="utf-8")
    done = python("run", "--report", "cost.json", program, executable=command, **outside)
    assert done.stdout.split() == [os.fspath(site / "autoshim" / "__init__.py"), "2.0"], done.stderr
    rows = json.loads((tmp_path / "cost.json").read_text(encoding="utf-8"))["rows"]
    assert [(row["op"], row["route"]) for row in rows] == [("aten::sum.dim_IntList", "reshape")]


def test_a_copy_of_the_package_without_its_policies_is_refused(tmp_path):
    shutil.copytree(ROOT / "autoshim", tmp_path / "autoshim")
    done = python("-c", "import autoshim, torch_directml; autoshim.enable()", cwd=tmp_path)
    assert "PolicyError" in done.stderr and "directml.toml is missing" in done.stderr
