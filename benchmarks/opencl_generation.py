"""`generate()` on pytorch_dlprim, beside CUDA and the CPU: `python -m benchmarks.opencl_generation [NAME ...]`.

Weights are random. The ways take turns in one process, and each figure is a median that includes the prompt. Each turn
has a longer prompt than the last, so that no length of a growing cache has a plan yet. The CPU and bare take one turn.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import statistics
import sys
import time
from typing import Any

import torch
import transformers
from torch import Tensor

import autoshim
from autoshim.backends import discovery
from benchmarks.opencl import HAS_CUDA, ROUNDS, bare, heading, unless_it_raises
from benchmarks.table import print_table

TOKENS = 24
BARE_TOKENS = 4
STATIC_CACHE = 256
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"

#: The architecture, the sizes above, and the other settings of the published model.
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "llama-1.1b": ("llama", (2048, 5632, 22, 32, 4, 64, 32000), {}),
    "qwen3-0.6b": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936), {"tie_word_embeddings": True}),
    "gemma3-1b": ("gemma3_text", (1152, 6912, 26, 4, 1, 256, 262144), {"sliding_window": 512}),
}
PROMPTS = torch.randint(3, 32000, (1, 1024), generator=torch.Generator().manual_seed(0))


def build(name: str) -> Any:
    kind, sizes, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES.split(), sizes, strict=True)), **settings)
    torch.manual_seed(0)
    with torch.device("cuda" if HAS_CUDA else "cpu"):  # The quicker one to draw the weights.
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model: Any, prompt: int, tokens: int = TOKENS) -> Tensor:
    ids = PROMPTS[:, :prompt].to(model.device)
    options: dict[str, Any] = {
        "max_new_tokens": tokens,
        "min_new_tokens": tokens,
        "do_sample": False,
        "pad_token_id": 0,
    }
    if (cache := getattr(model, "static_cache", None)) is not None:
        cache.reset()  # Dynamo may trace again for a new one.
        options["past_key_values"] = cache
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()


def rate(model: Any, prompt: int, tokens: int = TOKENS) -> float:
    start = time.perf_counter()
    generate(model, prompt, tokens)
    return tokens / (time.perf_counter() - start)


def bare_rate(model: Any) -> float:
    """Of fewer tokens, since each may take a second."""
    generate(model, 16, 2)
    return rate(model, 16, BARE_TOKENS)


def weight_bytes(model: Any) -> int:
    return sum(each.untyped_storage().nbytes() for each in model.parameters())


def compiled(model: Any, has_static_cache: bool) -> Any:
    """The same weights. Only the steps after the prompt are compiled, as transformers does it on CUDA."""
    clone, step = copy.copy(model), torch.compile(model.forward)

    def forward(input_ids: Tensor, **options: Any) -> Any:
        return (step if input_ids.shape[1] == 1 else model.forward)(input_ids=input_ids, **options)

    clone.forward = functools.wraps(model.forward)(forward)
    clone.static_cache = transformers.StaticCache(model.config, STATIC_CACHE) if has_static_cache else None
    return clone


def measure(name: str, device: torch.device) -> list[str]:
    with autoshim.enable(report=False):
        first = build(name)
        models = {"cpu": copy.deepcopy(first).cpu()} | ({"cuda": first} if HAS_CUDA else {})
        for way, dtype in (("eager", torch.float32), ("bfloat16", torch.bfloat16), ("float16", torch.float16)):
            models[way] = copy.deepcopy(models["cpu"]).to(dtype).to(device)
        torch.compiler.reset()
        models |= {"static": compiled(models["eager"], True), "compiled": compiled(models["eager"], False)}
        tokens = {way: generate(model, 16, 8) for way, model in models.items()}
        for model in models.values():
            if model.device.type != "cpu":
                generate(model, 200, 6)  # Long prompts have kernels of their own, and Dynamo traces a second length.
        turns: dict[str, list[float]] = {way: [] for way in models}
        for turn, way in itertools.product(range(ROUNDS), models):
            if way != "cpu" or not turn:
                turns[way].append(rate(models[way], 32 + turn * (TOKENS + 1)))
        memory = weight_bytes(models["bfloat16"]) / weight_bytes(models["eager"])
    with bare():
        rates = {"bare": unless_it_raises(lambda: bare_rate(copy.deepcopy(models["cpu"]).to(device)))}
    rates = {"cuda": math.nan} | rates | {way: statistics.median(each) for way, each in turns.items()}
    ratios = ("eager", "cuda"), ("compiled", "cuda"), ("static", "cuda"), ("bfloat16", "eager"), ("float16", "eager")
    return [
        name,
        *(f"{rates[way]:.1f}" for way in ("cpu", "cuda", "bare", "eager", "compiled", "static")),
        *(f"{rates[way] / rates[baseline]:.2f}" for way, baseline in ratios),
        f"{memory:.2f}",
        "yes" if all(torch.equal(tokens[way], tokens["cpu"]) for way in ("eager", "compiled", "static")) else "NO",
    ]


HEADER = ["Tokens/s", "CPU", "CUDA", "Bare", "Eager", "Compiled", "Compiled, static cache"]
HEADER += ["Eager / CUDA", "Compiled / CUDA", "Static / CUDA"]
HEADER += ["bfloat16 / float32", "float16 / float32", "16-bit weights / float32", "The CPU's tokens"]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - MODELS.keys():
        sys.exit(f"There is no model called {unknown.pop()}. Choose from: {', '.join(MODELS)}.")
    device = discovery.load("ocl").device()
    print(heading())
    print_table(HEADER, (measure(name, device) for name in sys.argv[1:] or MODELS))
