"""Unpacks a layer in each of GGUF's block layouts with diffusers' own code: gguf_layouts.py [WEIGHTS]

Run it under `autoshim run --as-cuda --backports`. For each layout it prints the name, whether the weights are the
CPU's, the kernels, and the bytes bound to kernels or copied.
"""

import sys

import gguf
import softdml
import torch
from diffusers.quantizers.gguf.utils import dequantize_functions

if __name__ == "__main__":
    weights = int(sys.argv[1]) if sys.argv[1:] else 3072**2
    for layout, unpack in dequantize_functions.items():
        sizes = per_block, block_bytes = gguf.GGML_QUANT_SIZES[layout]
        shape, generator = (weights // per_block, block_bytes), torch.Generator().manual_seed(0)
        blocks = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        on_device = blocks.cuda()
        for _ in range(5):
            before, result = softdml.counters(), unpack(on_device, *sizes)
        after, got, want = softdml.counters(), result.cpu(), unpack(blocks, *sizes)
        # Random bytes make scales of every size. DirectML rounds a product just past float16's range to infinity.
        is_at_the_limit = (want.abs() == torch.finfo(torch.float16).max) & (got == want * 2)
        matches = (got == want) | (got.isnan() & want.isnan()) | is_at_the_limit
        is_equal = got.dtype == want.dtype and bool(matches.all())
        print(layout.name, is_equal, *(after[key] - before[key] for key in ("dispatches", "bytes_bound")))
