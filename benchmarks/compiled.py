"""The host's time for a compiled step of full-size models on torch-directml, over the bare backend's eager step.

    tests/softdml/run -m benchmarks.compiled [WORD ...]

The software device runs in dry mode, where the plugin and DirectML do all their work on the host and no shader runs.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks import turns
from benchmarks.table import print_table

#: The bare step and the compiled one, as functions of `tests/programs/fullsize.py`. The bare backend fills a static
#: cache on the CPU, so that row is compared with its quicker step.
ROWS = {
    "Llama 1.1B token, static cache": ("llama_token_float16", "llama_token_with_a_static_cache"),
    "Llama 1.1B token, growing cache": ("llama_token_float16",) * 2,
    "GPT-2 token, growing cache": ("gpt2_token_float16",) * 2,
    "Stable Diffusion UNet, 512 pixels": ("diffusion_512",) * 2,
    "ResNet-50": ("resnet50",) * 2,
}
TURNS = 25


def start(name: str, is_compiled: bool) -> Callable[[], dict[str, float]]:
    import softdml
    import torch
    import torch_directml

    import autoshim
    from tests.programs import fullsize

    def timed() -> float:
        began = time.process_time()
        step()
        return time.process_time() - began

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    backports = _has_current_transformers()
    if is_compiled or backports:  # With no devices, the backend stays bare.
        autoshim.enable(report=False, backports=backports, devices=None if is_compiled else [])
    models: list[Any] = []
    build = fullsize.build
    fullsize.build = lambda *args: models.append(build(*args)) or models[-1]
    step = getattr(fullsize, f"full_{name}")(torch_directml.device())
    for _ in range(TURNS):  # The heaps grow for a while, as the host runs ahead of the device.
        step()
    eager = softdml.counters()["memory"]
    if is_compiled:
        models[0].forward = torch.compile(models[0].forward)
    warm_up = sum(timed() for _ in range(6))

    def turn() -> dict[str, float]:
        before, seconds, after = softdml.counters(), timed(), softdml.counters()
        kernels = after["dispatches"] - before["dispatches"]
        return {"seconds": seconds, "kernels": kernels, "memory": after["memory"] / eager, "warm-up": warm_up}

    return turn


def _has_current_transformers() -> bool:
    from importlib.metadata import version

    return int(version("transformers").partition(".")[0]) >= 5


def row(name: str) -> list[str]:
    bare, compiled = ROWS[name]
    with turns.worker(start, bare, False) as first, turns.worker(start, compiled, True) as second:
        old, new = zip(*[(first(), second()) for _ in range(TURNS)], strict=True)
    times = [[each["seconds"] for each in side] for side in (old, new)]
    return [
        name,
        *(f"{statistics.median(each) * 1e3:.1f}" for each in times),
        f"{turns.ratio(times[1], times[0]):.2f}",
        f"{old[-1]['kernels']:,} / {new[-1]['kernels']:,}",
        f"{new[-1]['memory']:.2f}",
        f"{new[-1]['warm-up']:.0f}",
    ]


if __name__ == "__main__":
    os.environ.update(SOFTDML_DRY="1", SOFTDML_MEMORY_MB="8192")
    chosen = [name for name in ROWS if any(word in name for word in sys.argv[1:] or [""])]
    columns = ["Step", "Bare, ms", "Compiled, ms", "Ratio", "Kernels", "Peak memory over eager", "Compiling, s"]
    print_table(columns, map(row, chosen))
