"""Running programs on a current torch, which is the oracle for the backports, and with current libraries.

`make current-env` installs both.
"""

import os
import sys
from pathlib import Path

import pytest
import torch
import zoo
from support import ROOT, python

HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autoshim"
PYTHON = HOME / "vulkan" / "bin" / "python"
LIBRARIES = HOME / "current" / "site-packages"
RUNNER = ROOT / "tests" / "programs" / "run_cuda_programs.py"

needed = pytest.mark.skipif(sys.platform == "win32", reason="The environment of current torch is set up on Linux.")


def run(*arguments, executable=PYTHON, env=None, **options):
    """The output of a Python that finds the current libraries first."""
    assert PYTHON.exists() and LIBRARIES.exists(), "run `make current-env`"
    path = os.pathsep.join(map(str, [LIBRARIES, ROOT, RUNNER.parent, *filter(None, [os.environ.get("PYTHONPATH")])]))
    # The libraries are installed without bytecode, so let the first import cache it.
    variables = {"PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTHONDONTWRITEBYTECODE": ""}
    finished = python(*arguments, executable=executable, env=variables | (env or {}), **options)
    assert finished.returncode == 0, finished.stderr[-5000:]
    return finished.stdout


def on_the_cpu(folder, names, **options):
    """The outcomes of programs such as `current_libraries:cuda_peft`, by name."""
    run(RUNNER, "want.pt", *names, cwd=folder, **options)
    return torch.load(folder / "want.pt", weights_only=True)


def on_the_device(folder, names, **options):
    command = "-m", "autoshim", "run", "--as-cuda", "--backports"
    run(*command, RUNNER, "got.pt", *names, cwd=folder, executable=sys.executable, **options)
    return torch.load(folder / "got.pt", weights_only=True)


def faults(got, want):
    """What is wrong with each program that differs from the CPU's, or did not compute on the device."""

    def fault(name):
        if "error" in got[name] | want[name]:
            return (got[name] | want[name])["error"]
        if (got[name]["device"], want[name]["device"]) != ("cuda", "cpu") or not got[name]["dispatches"]:
            return "it did not run on the device"
        return zoo.mismatch(name, got[name]["results"], want[name]["results"])

    return {name: text for name in got if (text := fault(name))}
