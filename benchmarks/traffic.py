"""What one steady training step asks of torch-directml, bare and shimmed: `tests/softdml/run -m benchmarks.traffic`."""

from __future__ import annotations

import math
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import softdml
import torch_directml

import autoshim
from benchmarks.nets import NETS
from benchmarks.table import print_table

COUNTERS = ("device_to_host_copies", "device_to_host_bytes", "dispatches")


def count(name: str, shimmed: bool) -> list[str]:
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The plugin's last words would break up the table.
    if shimmed:
        autoshim.enable(report=False)
    step, reference = NETS[name].trainer(torch_directml.device()), NETS[name].trainer("cpu")
    for _ in range(3):
        before = softdml.counters()
        loss, expected = step(), reference()
        after = softdml.counters()
    is_right = math.isclose(loss.item(), expected.item(), rel_tol=NETS[name].tolerance)
    return [*(f"{after[key] - before[key]:,}" for key in COUNTERS), "right" if is_right else "wrong"]


def count_apart(name: str, shimmed: bool) -> list[str]:
    """In a process of its own, since the bare backend may abort."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(count, name, shimmed).result()
        except RuntimeError as error:
            return ["", "", "", "aborts" if isinstance(error, BrokenProcessPool) else "raises"]


if __name__ == "__main__":
    columns = ["copies to host", "bytes", "dispatches", "loss"]
    header = ["Net", f"Bare: {columns[0]}", *columns[1:], f"Shimmed: {columns[0]}", *columns[1:]]
    print_table(header, ([name, *count_apart(name, False), *count_apart(name, True)] for name in NETS))
