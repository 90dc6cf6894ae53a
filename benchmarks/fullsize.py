"""The host's time for a step of full-size models on torch-directml, bare beside shimmed.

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


#: What each row compares with what. The bare backend cannot run the last three.
ROWS: dict[str, tuple[Side | None, Side]] = {
    "ResNet-50 inference": _pair("resnet50"),
    "EfficientNet inference": _pair("efficientnet"),
    "Stable Diffusion UNet, 512 pixels": _pair("diffusion_512"),
    "Llama 1.1B, one float16 token": _pair("llama_token_float16"),
    "ResNet-18 training": _pair("resnet18_training"),
    "BERT training": _pair("bert_training"),
    "Llama in bfloat16, against shimmed float16": (Side("llama_token_float16", ""), Side("llama_token_bfloat16", "")),
    'The same with `store = "float16"`': (Side("llama_token_float16", ""), Side("llama_token_bfloat16", IN_FLOAT16)),
    "LSTM training, 100 steps": (None, Side("lstm_training", "")),
}
SECONDS_PER_ROW = 6
LEAST_TURNS = 9


def start(side: Side) -> Callable[[], tuple[float, int, int]]:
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
    for _ in range(3):
        step()

    def turn() -> tuple[float, int, int]:
        """Seconds, dispatches and bytes of device memory."""
        before, began = softdml.counters()["dispatches"], time.process_time()
        step()
        seconds, after = time.process_time() - began, softdml.counters()
        return seconds, after["dispatches"] - before, after["memory"]

    return turn


def row(name: str) -> list[str]:
    baseline, measured = ROWS[name]
    with turns.worker(start, baseline or measured) as first, turns.worker(start, measured) as second:
        taken = [(first(), second())]
        deadline = time.monotonic() + SECONDS_PER_ROW
        while len(taken) < LEAST_TURNS or time.monotonic() < deadline:
            taken.append((first(), second()))
    sides = [tuple(zip(*side, strict=True)) for side in zip(*taken, strict=True)]
    columns = [
        [f"{statistics.median(seconds) * 1e3:.1f}", f"{dispatches[-1]:,}", f"{memory[-1] >> 20:,}"]
        for seconds, dispatches, memory in sides
    ]
    if baseline is None:
        return [name, "", columns[1][0], "", *columns[1][1:]]
    pairs = [f"{old} / {new}" for old, new in zip(columns[0][1:], columns[1][1:], strict=True)]
    return [name, columns[0][0], columns[1][0], f"{turns.ratio(sides[1][0], sides[0][0]):.2f}", *pairs]


if __name__ == "__main__":
    os.environ.update(SOFTDML_DRY="1", SOFTDML_MEMORY_MB="8192")
    chosen = [name for name in ROWS if any(word in name for word in sys.argv[1:] or [""])]
    print_table(["Step", "Bare, ms", "Shimmed, ms", "Ratio", "Dispatches", "Device memory, MB"], map(row, chosen))
