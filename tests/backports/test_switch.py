"""Switching the backports on and off, the version that they report, and the line that names their flag."""

import importlib.metadata
import importlib.util
import os
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support import ROOT, python, rand, script

import autoshim
from autoshim.diagnosis.commands import missing_backports, versions

OWNERS = [torch, torch.nn, torch.nn.Module, F, torch.nn.utils, torch.nn.utils.rnn, torch.library, torch.compiler]
OWNERS += [torch.utils.checkpoint, torch.utils.data.DataLoader, torch.serialization, torch.mps, importlib.metadata]


def snapshot():
    return [{name: id(value) for name, value in vars(owner).items() if callable(value)} for owner in OWNERS]


@pytest.mark.directml
def test_disable_undoes_everything(enable, monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    enable(backports=True)
    autoshim.disable()
    before = snapshot()
    enable(backports=True)
    assert [owner for owner, old, new in zip(OWNERS, before, snapshot(), strict=True) if old == new] == []
    autoshim.disable()
    assert snapshot() == before and importlib.metadata.version("torch").startswith("2.4.1")
    assert not hasattr(torch, "accelerator") and "torch.accelerator" not in sys.modules


@pytest.mark.vulkan
def test_a_torch_that_has_the_real_things_is_left_alone(enable):
    version, load, attention = importlib.metadata.version("torch"), torch.load, F.scaled_dot_product_attention
    enable(backports=True)
    assert (importlib.metadata.version("torch"), torch.load, F.scaled_dot_product_attention) == (
        version,
        load,
        attention,
    )
    assert "autoshim.backports.loading" not in sys.modules


def test_a_torch_that_they_were_not_written_for_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1")
    with pytest.raises(autoshim.AutoshimError, match=r"for torch 2\.4, and this is 2\.5\.1"):
        autoshim.enable(backports=True, report=False)


@pytest.mark.directml
def test_only_a_question_about_torch_by_name_gets_the_later_version(enable):
    version, numpy = importlib.metadata.version, importlib.metadata.version("numpy")
    enable(backports=True)
    assert (version("torch"), version("numpy")) == ("2.6.0", numpy)
    assert torch.__version__.startswith("2.4.1") and versions.installed()["torch"].version.public == "2.4.1"


@pytest.mark.directml
def test_a_function_that_was_imported_by_name_survives_another_enable(enable):
    enable(backports=True)
    attention, x = F.scaled_dot_product_attention, rand(1, 2, 2)
    enable(backports=True, strict=True)
    assert not attention(x, x, x, torch.zeros(2, 2, dtype=torch.bool)).any()


CHILD = """
    from importlib.metadata import version
    early = version("torch")  # Before torch is imported, as transformers asks.
    import torch
    print(early, torch.__version__[:5], torch.accelerator.__name__)
"""


@pytest.mark.directml
@pytest.mark.parametrize("how", ["run", "debug", "enable"])
def test_the_program_and_its_children_have_them(tmp_path, how):
    child = script(tmp_path, CHILD, "child.py")
    start = f"import subprocess, sys; subprocess.run([sys.executable, {str(child)!r}], check=True)"
    if how == "enable":
        finished = python("-c", f"import autoshim; autoshim.enable(backports=True); {start}")
    else:
        finished = python("-m", "autoshim", how, "--backports", script(tmp_path, start))
    assert (finished.returncode, finished.stdout) == (0, "2.6.0 2.4.1 torch.accelerator\n"), finished.stderr


def annotated(x: torch.Tensor, sizes: list[int]) -> torch.Tensor: ...


@pytest.mark.directml
@pytest.mark.parametrize(
    ("source", "is_hinted"),
    [
        ("torch.nn.Buffer(rand(1))", True),
        ("torch.accelerator.is_available()", True),
        ("torch.nn.Tanh().set_submodule('a', None)", True),
        ("from torch.distributed.tensor import DTensor", True),
        ("import torch.nn.attention.flex_attention", True),
        ("F.scaled_dot_product_attention(*[rand(1, 1, 1)] * 3, enable_gqa=True)", True),
        ("torch.utils.data.DataLoader([], in_order=False)", True),
        ("torch.library.custom_op('a::b', annotated, mutates_args=())", True),
        ("torch.nn.Bufer", False),
        ("import absent", False),
        ("rand(2) + rand(3)", False),
    ],
)
def test_only_a_failure_that_the_backports_cure_gets_the_hint(source, is_hinted):
    with pytest.raises(Exception) as caught:
        exec(source)
    assert bool(missing_backports.hint("".join(traceback.format_exception(caught.value)))) == is_hinted


@pytest.mark.directml
def test_a_run_that_fails_for_want_of_them_ends_by_naming_the_flag(tmp_path):
    finished = python("-m", "autoshim", "run", script(tmp_path, "import torch; torch.nn.Buffer"))
    assert finished.returncode == 1 and finished.stderr.splitlines()[-1].endswith("Run it with --backports.")


@pytest.fixture
def torchao(tmp_path):
    """A folder with a package that has torchao's name and version."""
    (tmp_path / "torchao-0.18.0.dist-info").mkdir()
    script(tmp_path, "Name: torchao\nVersion: 0.18.0\n", "torchao-0.18.0.dist-info/METADATA")
    return script(tmp_path, "import torch; torch.int1", "torchao.py").parent


@pytest.mark.directml
def test_libraries_do_not_find_torchao_and_importing_it_says_why(enable, torchao, monkeypatch):
    monkeypatch.syspath_prepend(torchao)
    enable(backports=True)
    assert importlib.util.find_spec("torchao") is None
    with pytest.raises(ImportError, match=r"torchao 0\.18\.0 cannot work here"):
        importlib.import_module("torchao")
    autoshim.disable()
    assert importlib.util.find_spec("torchao") is not None


@pytest.mark.directml
def test_doctor_names_the_flag_and_warns_of_torchao(torchao):
    finished = python("-m", "autoshim", "doctor", env={"PYTHONPATH": os.pathsep.join([str(torchao), str(ROOT)])})
    assert "autoshim run --backports" in finished.stdout and "torchao 0.18.0 cannot work" in finished.stdout
    assert finished.stdout.endswith("except for torchao\n")
