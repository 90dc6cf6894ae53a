"""Current libraries give a current torch's results on torch-directml."""

import sys

import current_libraries
import current_torch
import pytest
from support import ROOT, script

from autoshim.backports import libraries

pytestmark = [pytest.mark.directml, current_torch.needed]

NAMES = [f"current_libraries:{name}" for name in vars(current_libraries) if name.startswith("cuda_")]
#: It needs torchvision, which the environment of current torch lacks. It runs on torch 2.4.1 without the backports.
TIMM = "current_libraries:cuda_timm"


def test_each_program_gives_the_results_of_a_current_torchs_cpu(tmp_path):
    """They share processes, since the libraries load slowly."""
    want = current_torch.on_the_cpu(tmp_path, [name for name in NAMES if name != TIMM])
    want |= current_torch.on_the_cpu(tmp_path, [TIMM], executable=sys.executable)
    assert current_torch.faults(current_torch.on_the_device(tmp_path, NAMES), want) == {}


def test_without_the_flag_the_last_line_names_it(tmp_path):
    program = script(tmp_path, "import transformers; transformers.AutoModel.from_config(None)")
    with pytest.raises(
        AssertionError, match=r"transformers 5\S+ expects a later torch than 2\.4\.1\. Run it with --backports"
    ):
        current_torch.run("-m", "autoshim", "run", program, executable=sys.executable)


def test_enabling_them_after_transformers_has_refused_torch_is_an_error():
    source = "import transformers, autoshim; autoshim.enable(backports=True)"
    with pytest.raises(AssertionError, match="AutoshimError: transformers has already found torch too old"):
        current_torch.run("-c", source, executable=sys.executable)


def test_doctor_and_the_manual_know_the_versions_that_are_tested():
    pinned = (ROOT / "tests/programs/requirements-current.txt").read_text(encoding="utf-8").replace("_", "-").split()
    page = (ROOT / "docs/backports.md").read_text(encoding="utf-8").lower()
    for name, version in libraries.TESTED.items():
        assert f"{name}=={version}" in pinned
        assert f"| {name} | {version} | {libraries.TESTED_FOR_PYTHON_3_10.get(name, version)} |" in page
