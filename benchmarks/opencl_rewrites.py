"""Each rewrite that pytorch_dlprim uses, beside the trip to the CPU that it replaces.

python -m benchmarks.opencl_rewrites [NAME ...]
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import autoshim
from autoshim.backends import discovery
from benchmarks import cases
from benchmarks.table import print_table

SCALE = 0.25
#: The shipped policy keeps these from their rewrites, because of this benchmark.
SOLVERS = ["linalg_inv_ex", "_linalg_det", "linalg_cholesky_ex"]


def matrices(name: str, count: int, order: int) -> cases.Case:
    """A heavy diagonal makes them positive definite."""
    function, batch = getattr(torch.linalg, name), cases.fixed(count, order, order, trained=False)
    return lambda x: function(x + order * torch.eye(order, device=x.device)), batch


CASES = {
    **{
        f"{name}, {count} of order {order}": matrices(name, count, order)
        for name in ("inv", "det", "cholesky")
        for count, order in ((1, 4), (64, 16), (10_000, 4))
    },
    **{name: case for name, case in cases.CASES.items() if all(each.dtype != cases.HALF for each in case[1:])},
}
del CASES["int64 floor_divide"]  # Its divisors include 0.


def milliseconds(run: Callable[[], Any]) -> float:
    """The best of three calls, each to the end of the device's work."""
    times = []
    for _ in range(3):
        torch.ocl.synchronize(0)
        start = time.perf_counter()
        run()
        torch.ocl.synchronize(0)
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def routed(ops: list[str], route: str, policy: Path) -> Any:
    policy.write_text(f'[[rule]]\nop = {ops}\nroute = "{route}"\nreason = "To compare."\n', "utf-8")
    return autoshim.enable(policy, report=False)


def rows(name: str, device: torch.device, policy: Path) -> Iterator[list[str]]:
    with routed(SOLVERS, "rewrite", policy):
        for suffix, (run, _) in zip(("", ", backward"), cases.passes(CASES[name], SCALE, device, True), strict=False):
            with autoshim.profile() as region:
                rewritten = milliseconds(run)
            if ops := sorted({row.op for row in region.report.rows if row.route == "rewrite"}):
                with routed(ops, "cpu", policy):
                    cpu = milliseconds(run)
                yield [name + suffix, f"{rewritten:.2f}", f"{cpu:.2f}", f"{cpu / rewritten:.2f}"]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"There is no case called {unknown.pop()}. Choose from: {', '.join(CASES)}.")
    device = discovery.load("ocl").device()
    with tempfile.TemporaryDirectory() as folder:
        table = (row for name in sys.argv[1:] or CASES for row in rows(name, device, Path(folder, "policy.toml")))
        print_table(["Op", "Rewritten, ms", "Through the CPU, ms", "CPU / rewritten"], table)
