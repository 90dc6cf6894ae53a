"""`autoshim run --as-cuda` runs programs that were written for CUDA, and without it the command names the flag."""

import cuda_libraries
import cuda_scripts
import pytest
import torch
import zoo
from support import ROOT, python, script, torchrun

from autoshim import Report
from autoshim.cli import main

RUNNER = ROOT / "tests" / "programs" / "run_cuda_programs.py"
NAMES = [name for module in (cuda_scripts, cuda_libraries) for name in vars(module) if name.startswith("cuda_")]
#: The environment of current torch lacks their libraries.
DIRECTML_ONLY = {"cuda_lightning", "cuda_stable_baselines", "cuda_diffusers"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, backend):
    """Of each program, on the device and on the CPU. They share two processes, since the libraries load slowly."""
    folder = tmp_path_factory.mktemp("cuda")
    names = [name for name in NAMES if backend.name == "torch_directml" or name not in DIRECTML_ONLY]
    command = "-m", "autoshim", "run", "--as-cuda"
    for finished in (
        python(*command, RUNNER, "got.pt", *names, cwd=folder),
        python(RUNNER, "want.pt", *names, cwd=folder),
    ):
        assert finished.returncode == 0, finished.stderr
    return [torch.load(folder / name, weights_only=True) for name in ("got.pt", "want.pt")]


@pytest.mark.directml
def test_each_program_gives_the_cpus_values_and_computes_on_directml(outcomes, monkeypatch):
    assert wrong(outcomes, monkeypatch) == {}
    assert [name for name, outcome in outcomes[0].items() if outcome["dispatches"] >= 9] == NAMES


@pytest.mark.vulkan
def test_each_program_gives_the_cpus_values_with_current_libraries(outcomes, monkeypatch):
    assert wrong(outcomes, monkeypatch) == {}


def wrong(outcomes, monkeypatch):
    def fault(name, got, want):
        if "error" in got | want:
            return (want | got)["error"]
        if (got["device"], want["device"]) != ("cuda", "cpu"):
            return f"it ran on {got['device']}"
        return zoo.mismatch(name, got["results"], want["results"])

    monkeypatch.setattr(zoo, "LOOSE", cuda_scripts.LOOSE | cuda_libraries.LOOSE)
    faults = {name: fault(name, got, outcomes[1][name]) for name, got in outcomes[0].items()}
    return {name: text for name, text in faults.items() if text}


RANKS = """
    import os, sys, torch, torch.distributed as dist

    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    layer = torch.nn.Linear(1, 1, bias=False).to(rank)
    model = torch.nn.parallel.DistributedDataParallel(layer, device_ids=[rank], output_device=rank)
    dist.barrier()
    model(torch.full((1, 1), 1.0 + rank, device=f"cuda:{rank}")).backward()
    agree = layer.weight.device == torch.device(rank) and layer.weight.get_device() == rank
    sys.stdout.write(f"{agree} {layer.weight.grad.item()}\\n")
    dist.destroy_process_group()
"""


@pytest.mark.directml
def test_two_nccl_ranks_share_the_device(tmp_path):
    finished = torchrun(script(tmp_path, RANKS), "--as-cuda")
    assert (finished.returncode, finished.stdout) == (0, "True 1.5\n" * 2), finished.stderr


QUEUED = """
    import sys, torch, torch.multiprocessing as mp

    def double(inbox, outbox):
        outbox.put(inbox.get() * 2)

    if __name__ == "__main__":
        context = mp.get_context("spawn")
        inbox, outbox = context.Queue(), context.Queue()
        worker = context.Process(target=double, args=(inbox, outbox))
        worker.start()
        inbox.put(torch.arange(3.0).cuda())
        result = outbox.get(timeout=200)
        worker.join()
        print(result.device, result.tolist(), sys.argv[1:])
"""


def test_the_verdict_and_the_saved_report_name_the_adapter_that_was_chosen(tmp_path, backend):
    program = script(tmp_path, "import torch; torch.ones(2).cuda().exp()")
    finished = python("-m", "autoshim", "run", "--as-cuda", "--report", tmp_path / "cost.json", program)
    assert finished.stderr.splitlines()[-1].endswith(f" Device: {backend.adapters()[0]}.")
    assert Report.load(tmp_path / "cost.json").adapters == (backend.adapters()[0],)


@pytest.mark.directml
def test_debug_and_verify_take_it_and_a_worker_gets_tensors_through_a_queue(tmp_path):
    finished = python("-m", "autoshim", "debug", "--verify", "--as-cuda", script(tmp_path, QUEUED), "--as-cuda")
    assert (finished.returncode, finished.stdout) == (0, "cuda:0 [0.0, 2.0, 4.0] ['--as-cuda']\n"), finished.stderr


@pytest.mark.parametrize(
    ("source", "is_named"),
    [
        ("torch.ones(1).to('cuda' if torch.cuda.is_available() else 'cpu')", True),
        ("torch.ones(1).cuda()", True),
        ("list(torch.utils.data.DataLoader([1], pin_memory=True))", False),
        ("import {backend}; torch.cuda.is_available(); torch.ones(2).to('{device}').digamma()", False),
    ],
)
@pytest.mark.directml
def test_a_run_that_asks_for_cuda_in_vain_ends_by_naming_the_flag(tmp_path, backend, device, source, is_named):
    program = script(tmp_path, "import torch; " + source.format(backend=backend.name, device=device))
    lines = python("-m", "autoshim", "run", program).stderr.splitlines()
    assert [line for line in lines if "--as-cuda" in line] == lines[-1:] * is_named


@pytest.mark.directml
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cuda"], "finds no CUDA device. To run a CUDA program on another backend, use --as-cuda"),
        (["--device", "cuda", "--as-cuda"], "Give only one"),
        (["--as-cuda=vulkan"], "no backend to present as CUDA: looked for torchvulkan"),
    ],
)
def test_a_wrong_choice_is_refused_before_the_script_starts(tmp_path, capfd, options, message):
    assert main(["run", *options, str(script(tmp_path, "print('started')"))]) == 2
    out, err = capfd.readouterr()
    assert not out and message in err and err.count("\n") == 1
