"""A step of full-size models on torch-directml, bare beside shimmed: its kernels, their bytes, and the host's time.

    tests/softdml/run -m benchmarks.fullsize [WORD ...]

The software device runs in dry mode, where the plugin and DirectML do all their work on the host and no shader runs.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import turns
from benchmarks.table import print_table

IN_FLOAT16 = '[[stand_in]]\ndtype = "bfloat16"\nstore = "float16"\n'


class Side(NamedTuple):
    model: str  #: A function of `tests/programs/fullsize.py`.
    policy: str | None = None  #: None for no shim.


def _pair(model: str) -> tuple[Side, Side]:
    return Side(model), Side(model, "")


#: What each row compares with what. The bare backend cannot run the last two.
ROWS: dict[str, tuple[Side, Side]] = {
    "Stable Diffusion UNet, 512 pixels": _pair("diffusion_512"),
    "Llama 1.1B, one float16 token": _pair("llama_token_float16"),
    "GPT-2, one float16 token": _pair("gpt2_token_float16"),
    "ResNet-50 inference": _pair("resnet50"),
    "EfficientNet inference": _pair("efficientnet"),
    "ResNet-18 training": _pair("resnet18_training"),
    "BERT training": _pair("bert_training"),
    "Llama in bfloat16, against shimmed float16": (Side("llama_token_float16", ""), Side("llama_token_bfloat16", "")),
    'The same with `store = "float16"`': (Side("llama_token_float16", ""), Side("llama_token_bfloat16", IN_FLOAT16)),
}
WARM_STEPS = 5  # By then every call of a step has been recorded.
SECONDS_PER_ROW = 10
LEAST_TURNS = 9


class Turn(NamedTuple):
    seconds: float
    kernels: int
    bytes_bound: int


def start(side: Side) -> Callable[[], Turn]:
    import softdml
    import torch
    import torch_directml

    import autoshim
    from tests.programs import fullsize

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if side.policy is not None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "policy.toml").write_text(side.policy, "utf-8")
            autoshim.enable(Path(folder, "policy.toml"), report=False)
    step = getattr(fullsize, f"full_{side.model}")(torch_directml.device())
    for _ in range(WARM_STEPS):
        step()

    def turn() -> Turn:
        before, began = softdml.counters(), time.process_time()
        step()
        seconds, after = time.process_time() - began, softdml.counters()
        return Turn(seconds, *(after[name] - before[name] for name in ("dispatches", "bytes_bound")))

    return turn


def row(name: str) -> list[str]:
    with turns.worker(start, ROWS[name][0]) as first, turns.worker(start, ROWS[name][1]) as second:
        taken = [(first(), second())]
        deadline = time.monotonic() + SECONDS_PER_ROW
        while len(taken) < LEAST_TURNS or time.monotonic() < deadline:
            taken.append((first(), second()))
    cells = [name]
    for field, unit, digits in (("kernels", 1, 0), ("bytes_bound", 1e9, 1), ("seconds", 1e-3, 1)):
        old, new = ([getattr(turn, field) for turn in side] for side in zip(*taken, strict=True))
        cells += [" / ".join(f"{statistics.median(side) / unit:,.{digits}f}" for side in (old, new))]
        cells += [f"{turns.ratio(new, old):.2f}"]
    return cells


if __name__ == "__main__":
    os.environ.update(SOFTDML_DRY="1", SOFTDML_MEMORY_MB="8192")
    chosen = [name for name in ROWS if any(word in name for word in sys.argv[1:] or [""])]
    header = ["Step, bare / shimmed", "Kernels", "Ratio", "GB bound", "Ratio", "Host, ms", "Ratio"]
    print_table(header, map(row, chosen))
