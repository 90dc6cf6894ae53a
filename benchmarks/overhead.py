"""What the shim costs where no help is needed: `python -m benchmarks.overhead`, with a backend installed.

A process with the shim and one without take short turns at a tiny MLP step, and report their CPU time. The median
ratio of neighbouring turns counts, since a shared machine changes speed from one second to the next. A second process
without the shim shows what error is left.
"""

from __future__ import annotations

import compileall
import contextlib
import functools
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.nn import functional

import autoshim
from autoshim.backends import discovery
from benchmarks import turns
from benchmarks.table import print_table

TURNS = 200
BURSTS_PER_TURN = 3
STEPS_PER_BURST = 5  # Few, so that some bursts run without the scheduler interrupting them.
#: The last comes last because a slice changes its process for good: on DirectML, views have hooks from then on.
PLACES = ("CPU tensors", "Device tensors", "Device tensors, after a slice")
WORK = [(place, loss) for place in PLACES for loss in ("mse_loss", "cross_entropy")]

STARTUP = """
import gc, time
def seconds(statement):
    gc.collect()  # What earlier imports left for the collector is not this statement's cost.
    start = time.process_time()
    exec(statement, globals())
    return time.process_time() - start
print(*map(seconds, ["import torch", "import {backend}", "from autoshim import enable", "enable(report=False)"]))
"""


def trainer(device: torch.device, loss_name: str, activation: type = torch.nn.ReLU) -> Callable[[], torch.Tensor]:
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), activation(), torch.nn.Linear(32, 4)).to(device)
    batch = torch.randn(8, 16).to(device)
    target = (torch.randn(8, 4) if loss_name == "mse_loss" else torch.randint(4, (8,))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = getattr(functional, loss_name)(model(batch), target)
        loss.backward()
        optimizer.step()
        return loss

    return step


def start(backend_name: str, shimmed: bool) -> Callable[[str, str], float]:
    torch.set_num_threads(1)
    device = discovery.load(backend_name).device()
    if shimmed:
        autoshim.enable(report=False)

    @functools.cache
    def burst(place: str, loss_name: str) -> Callable[[], object]:
        step = trainer(torch.device("cpu") if place == PLACES[0] else device, loss_name)
        if place == PLACES[-1]:
            torch.ones(4, device=device)[1:]
        return lambda: [step() for _ in range(STEPS_PER_BURST)][-1].item()

    def seconds(*work: str) -> float:
        return min(timeit.repeat(burst(*work), "gc.enable()", time.process_time, BURSTS_PER_TURN, 1)) / STEPS_PER_BURST

    return seconds


def step_rows(backend_name: str) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(turns.worker(start, backend_name, shimmed)) for shimmed in (True, False, False)]
        for work in WORK:
            shim, bare, control = zip(*([side(*work) for side in sides] for _ in range(TURNS)), strict=True)
            times = (f"{statistics.median(each) * 1e6:.0f} us" for each in (bare, shim))
            yield ["{}, `{}`".format(*work), *times, *(f"{turns.ratio(each, bare):.2f}" for each in (shim, control))]


def startup_rows(backend_name: str) -> list[list[str]]:
    """Against `import torch`, with the bytecode that an installation has."""
    compileall.compile_dir(Path(autoshim.__file__).parent, quiet=1)
    command = [sys.executable, "-c", STARTUP.format(backend=backend_name)]
    runs = [map(float, subprocess.check_output(command).split()[-4:]) for _ in range(5)]
    base, _, importing, enabling = map(min, zip(*runs, strict=True))
    parts = {"`from autoshim import enable`": importing, "`enable()`": enabling}
    return [
        [name, f"{base * 1e3:.0f} ms", f"{seconds * 1e3:.0f} ms", f"{seconds / base:.3f}"]
        for name, seconds in parts.items()
    ]


if __name__ == "__main__":
    backend = discovery.load(None)
    print(backend, backend.version)
    print_table(["MLP step", "Bare", "Shim", "Ratio", "Bare against bare"], step_rows(backend.name))
    print_table(["Start", "`import torch`", "Time", "Share"], startup_rows(backend.name))
