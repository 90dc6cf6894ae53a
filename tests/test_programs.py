"""Whole programs give the CPU's answers: the small cases of users' reports, and the model zoo."""

import pytest
import reports
import reports_open
import silent
import torch
import zoo
from support import LOOPBACK

CPU = torch.device("cpu")
CASES = [name for name in vars(reports) if name.startswith("case_")]
#: These import torchvision or torch_directml.
NEEDING_DIRECTML = ("roi_align_thin_box", "backend_loaded_after_a_backward")
SILENT = [
    pytest.param(name[5:], marks=[pytest.mark.directml] * (name[5:] in NEEDING_DIRECTML))
    for name in vars(silent)
    if name.startswith("case_")
]
WORKS = [pytest.param(name, marks=[pytest.mark.without_float64] * ("_core_" in name)) for name in zoo.names()]


@pytest.mark.without_float64
@pytest.mark.parametrize("name", CASES)
def test_a_reported_failure_gives_the_cpus_answer(name, backend, device, enable):
    def results(place):
        result = getattr(reports, name)(place)
        return result if isinstance(result, tuple) else (result,)

    if backend.name == "pytorch_ocl":
        enable()  # Its import alone breaks optimizers and pinned loaders, on the CPU too.
    want = results(CPU)
    enable()
    tolerance = 2e-2 if name.removeprefix("case_") in reports.LOW_PRECISION else 1e-4
    for got, expected in zip(results(device), want, strict=True):
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(got.cpu(), expected, rtol=tolerance, atol=tolerance)
        else:
            assert got == expected


@pytest.mark.directml
@pytest.mark.parametrize("name", [name for name in vars(reports_open) if name.startswith("case_")])
def test_a_failure_from_an_open_report_gives_the_cpus_answer(name, device, enable):
    enable()
    case, tolerance = getattr(reports_open, name), 2e-2 if name[5:] in reports_open.LOW_PRECISION else 1e-4
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True, "check_device": False}
    torch.testing.assert_close(case(device), case(CPU), **options)


@pytest.mark.parametrize("name", SILENT)
def test_an_easily_missed_case_gives_the_cpus_answer(name, backend, device, enable, monkeypatch):
    """Cold and warm, since a plan is cached and a retry is remembered."""
    for variable, value in LOOPBACK.items():
        monkeypatch.setenv(variable, value)
    case, tolerance = getattr(silent, f"case_{name}"), 2e-2 if name in silent.LOW_PRECISION else 1e-4
    want = case(CPU)
    enable(as_cuda=name in silent.AS_CUDA)
    for _ in range(1 if name == "backend_loaded_after_a_backward" else 2):  # That one starts a new process.
        got = case(torch.device("cuda") if name in silent.AS_CUDA else device)
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False)


@pytest.mark.directml
@pytest.mark.parametrize("name", WORKS)
def test_a_real_model_gives_the_cpus_answer(name, device, enable):
    want = getattr(zoo, name)(CPU)
    enable()
    assert zoo.mismatch(name, getattr(zoo, name)(device), want) is None
