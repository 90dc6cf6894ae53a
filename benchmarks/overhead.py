"""What the shim costs where no help is needed: `python -m benchmarks.overhead`, with a backend installed.

A process with the shim and one without take turns at a tiny MLP step. Each reports its CPU time, and the quickest turn
counts, which keeps other load on the machine out of the figures.
"""

from __future__ import annotations

import multiprocessing
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from benchmarks.table import print_table

TURNS = 60
STEPS_PER_TURN = 50

STARTUP = """
import time
start = time.process_time()
import torch
torch_seconds = time.process_time() - start
import {backend}
start = time.process_time()
import autoshim
autoshim.enable(report=False)
print(torch_seconds, time.process_time() - start)
"""


def serve(pipe: Connection, backend_name: str, shimmed: bool) -> None:
    import torch

    import autoshim
    from autoshim import backends

    def trainer(device: torch.device):
        model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).to(device)
        batch, target = torch.randn(8, 16).to(device), torch.randn(8, 4).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def turn() -> None:
            for _ in range(STEPS_PER_TURN):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(batch), target)
                loss.backward()
                optimizer.step()
            loss.item()

        return turn

    torch.set_num_threads(1)
    device = backends.load(backend_name).device()
    if shimmed:
        autoshim.enable(report=False)
    turns = {"CPU": trainer(torch.device("cpu")), "device": trainer(device)}
    while place := pipe.recv():
        start = time.process_time()
        turns[place]()
        pipe.send((time.process_time() - start) / STEPS_PER_TURN)


def step_rows(backend_name: str) -> list[list[str]]:
    pipes = []
    for shimmed in (False, True):
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, backend_name, shimmed)).start()
        pipes.append(ours)

    def seconds(pipe: Connection, place: str) -> float:
        pipe.send(place)
        return pipe.recv()

    rows = []
    for place in ("CPU", "device"):
        bare, shimmed = map(min, zip(*([seconds(pipe, place) for pipe in pipes] for _ in range(TURNS)), strict=True))
        rows.append(
            [f"MLP step, {place} tensors", f"{bare * 1e6:.0f} us", f"{shimmed * 1e6:.0f} us", f"{shimmed / bare:.2f}"]
        )
    for pipe in pipes:
        pipe.send(None)
    return rows


def startup_row(backend_name: str) -> list[str]:
    command = [sys.executable, "-c", STARTUP.format(backend=backend_name)]
    runs = [map(float, subprocess.check_output(command).split()[-2:]) for _ in range(5)]
    importing, enabling = map(min, zip(*runs, strict=True))
    return [
        "`import torch`, then `enable()`",
        f"{importing * 1e3:.0f} ms",
        f"{enabling * 1e3:.0f} ms",
        f"{enabling / importing:.2f}",
    ]


if __name__ == "__main__":
    from autoshim import backends

    backend = backends.load(None)
    print_table(
        [f"{backend} {backend.version}", "Bare", "Shim", "Ratio"], [*step_rows(backend.name), startup_row(backend.name)]
    )
