"""What today's applications ask of CUDA gives the CPU's answers under `as_cuda`."""

import applications
import pytest
import torch
from support import python

import autoshim

NAMES = [name.removeprefix("case_") for name in vars(applications) if name.startswith("case_")]
#: These count the bytes of the software DirectML device.
ON_MEMORY = {
    "attention_on_slices_of_one_projection",
    "float8_takes_one_byte",
    "free_memory_within_total",
    "unpack_nibbles_traffic",
}
CASES = [
    pytest.param(name, marks=[pytest.mark.directml] * (name in ON_MEMORY))
    for name in NAMES
    if name != "warm_up_allocation"
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_the_cpus_answer(name, backend):
    if backend.key != "PrivateUse1":
        pytest.skip("only an out-of-tree backend is presented as CUDA")
    case = getattr(applications, f"case_{name}")
    want = case(torch.device("cpu"))
    with autoshim.enable(as_cuda=True, backports=name in applications.BACKPORTS, report=False):
        torch.testing.assert_close(case(torch.device("cuda")), want, check_device=False)


@pytest.mark.directml
def test_an_unused_tensor_past_the_size_limit_is_allowed():
    source = (
        "import applications, autoshim, torch; autoshim.enable(as_cuda=True);"
        "print(applications.case_warm_up_allocation('cuda').tolist())"
    )
    finished = python("-c", source, env={"SOFTDML_MEMORY_MB": "8192"})
    assert finished.stdout == f"{applications._rand(4).tolist()}\n", finished.stderr
