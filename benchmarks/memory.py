"""Memory over 100,000 reroutes whose shapes never repeat: `python -m benchmarks.memory [DEVICE]`, on Linux."""

from __future__ import annotations

import gc
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import autoshim
from autoshim.backends import discovery
from benchmarks.table import print_table

POLICY = """
format = 1
rule = [
    { op = ["lerp", "flip"], route = "rewrite", reason = "Forced." },
    { op = "erfinv", route = "cpu", reason = "Forced." },
]
"""


def reroute(device: torch.device, numbers: range) -> None:
    """One reroute for each number, on a shape that no other number has."""
    for number in numbers:
        shape = (1 + number % 8, 1 + number // 8 % 32, 1 + number // 256)
        tensor = torch.zeros(shape, device=device)
        (lambda: tensor.lerp(tensor, 1 / (number + 2)), lambda: tensor.flip(2), tensor.erfinv)[number % 3]()  # noqa: B023


def python_blocks() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def _resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text("ascii").split()[1])
    return pages * 4096 / 2**20


def _rows(device: torch.device) -> Iterator[list[str]]:
    for done in range(0, 100_000, 20_000):
        reroute(device, range(done, done + 20_000))
        calls = sum(row.calls for row in autoshim.report().rows)
        yield [f"{calls:,}", f"{python_blocks():,}", f"{_resident_megabytes():.0f}"]


if __name__ == "__main__":
    backend = discovery.load(sys.argv[1] if sys.argv[1:] else None)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "policy.toml").write_text(POLICY, "utf-8")
        autoshim.enable(Path(folder, "policy.toml"), devices=[backend.device_type], report=False)
    print_table(["Reroutes", "Python blocks", "Resident MB"], _rows(backend.device()))
