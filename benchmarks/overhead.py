"""What the shim costs where no help is needed: `python -m benchmarks.overhead`, with a backend installed.

A process with the shim and one without take turns at a tiny MLP step. Each reports its CPU time, and the quickest
burst counts, which keeps other load on the machine out of the figures.
"""

from __future__ import annotations

import compileall
import multiprocessing
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch.nn import functional

import autoshim
from autoshim import backends
from benchmarks.table import print_table

TURNS = 30
BURSTS_PER_TURN = 8
STEPS_PER_BURST = 5  # Few, so that some bursts run without the scheduler interrupting them.
WORK = [(place, loss) for place in ("CPU", "device") for loss in ("mse_loss", "cross_entropy")]

STARTUP = """
import gc, time
def seconds(statement):
    gc.collect()  # What earlier imports left for the collector is not this statement's cost.
    start = time.process_time()
    exec(statement, globals())
    return time.process_time() - start
print(*map(seconds, ["import torch", "import {backend}", "from autoshim import enable", "enable(report=False)"]))
"""


def _trainer(device: torch.device, loss_name: str) -> Callable[[], None]:
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).to(device)
    batch = torch.randn(8, 16).to(device)
    target = (torch.randn(8, 4) if loss_name == "mse_loss" else torch.randint(4, (8,))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def burst() -> None:
        for _ in range(STEPS_PER_BURST):
            optimizer.zero_grad()
            loss = getattr(functional, loss_name)(model(batch), target)
            loss.backward()
            optimizer.step()
        loss.item()

    return burst


def serve(pipe: Connection, backend_name: str, shimmed: bool) -> None:
    torch.set_num_threads(1)
    devices = {"CPU": torch.device("cpu"), "device": backends.load(backend_name).device()}
    if shimmed:
        autoshim.enable(report=False)
    bursts = {(place, loss): _trainer(devices[place], loss) for place, loss in WORK}
    while work := pipe.recv():
        pipe.send(
            min(timeit.repeat(bursts[work], "gc.enable()", time.process_time, BURSTS_PER_TURN, 1)) / STEPS_PER_BURST
        )


def step_rows(backend_name: str) -> list[list[str]]:
    pipes = []
    for shimmed in (False, True):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, backend_name, shimmed)).start()
        pipes.append(ours)

    def seconds(pipe: Connection, work: tuple[str, str]) -> float:
        pipe.send(work)
        return pipe.recv()

    rows = []
    for work in WORK:
        bare, shimmed = map(min, zip(*([seconds(pipe, work) for pipe in pipes] for _ in range(TURNS)), strict=True))
        rows.append(
            [
                "MLP step, {} tensors, `{}`".format(*work),
                f"{bare * 1e6:.0f} us",
                f"{shimmed * 1e6:.0f} us",
                f"{shimmed / bare:.2f}",
            ]
        )
    for pipe in pipes:
        pipe.send(None)
    return rows


def startup_rows(backend_name: str) -> list[list[str]]:
    """Against `import torch`, with the bytecode that an installation has."""
    compileall.compile_dir(Path(autoshim.__file__).parent, quiet=1)
    command = [sys.executable, "-c", STARTUP.format(backend=backend_name)]
    runs = [map(float, subprocess.check_output(command).split()[-4:]) for _ in range(5)]
    base, _, importing, enabling = map(min, zip(*runs, strict=True))
    parts = {"`from autoshim import enable`": importing, "`enable()`": enabling}
    return [
        [f"{name}, against `import torch`", f"{base * 1e3:.0f} ms", f"{seconds * 1e3:.0f} ms", f"{seconds / base:.3f}"]
        for name, seconds in parts.items()
    ]


if __name__ == "__main__":
    backend = backends.load(None)
    header = [f"{backend} {backend.version}", "Bare", "Shim", "Ratio"]
    print_table(header, step_rows(backend.name) + startup_rows(backend.name))
