"""Whole programs give the CPU's answers: the small cases of users' reports, and the model zoo."""

import pytest
import reports
import reports_open
import torch
import zoo

CPU = torch.device("cpu")
CASES = [name for name in vars(reports) if name.startswith("case_")]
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


@pytest.mark.directml
@pytest.mark.parametrize("name", WORKS)
def test_a_real_model_gives_the_cpus_answer(name, device, enable):
    want = getattr(zoo, name)(CPU)
    enable()
    assert zoo.mismatch(name, getattr(zoo, name)(device), want) is None
