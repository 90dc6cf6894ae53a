import os

import pytest
from support import ROOT, python, script


@pytest.mark.without_float64
def test_doctor_names_the_backend_adapter_and_policies_and_passes_its_smoke_test(tmp_path, backend, device):
    script(tmp_path, '[[rule]]\nop = "tan"\nroute = "cpu"', "autoshim.toml")
    finished = python("-m", "autoshim", "doctor", "--device", backend.name, cwd=tmp_path)
    float64 = "with float64" if backend.has_trait("float64", device) else "without float64"
    assert finished.returncode == 0, finished.stdout
    for fact in (backend.version, backend.adapters()[0], float64, "autoshim.toml (rules: 1", "the CPU's answer"):
        assert fact in finished.stdout


@pytest.mark.directml
def test_doctor_survives_a_backend_that_crashes_on_import(tmp_path):
    script(tmp_path, "import os; print('no driver', flush=True); os.abort()", "torch_directml.py")
    finished = python("-m", "autoshim", "doctor", env={"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])})
    assert finished.returncode == 1 and "Traceback" not in finished.stderr
    assert "FAILED: the process crashed" in finished.stdout and "no driver" in finished.stdout
    assert "directml.toml" in finished.stdout
