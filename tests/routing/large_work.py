"""Programs for the software device's dry mode. Each prints what it saw, as JSON."""

import json
import sys

import fullsize
import softdml
import torch
import torch.nn.functional as F
import torch_directml

import autoshim

DEVICE = torch_directml.device()


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def masked_attention(device):
    query, mask = empty(1, 12, 17550, 64), empty(1, 1, 17550, 17550, dtype=torch.bool)
    return lambda: F.scaled_dot_product_attention(query, query, query, mask)


def encoder_layer(device):
    layer = fullsize.build(lambda: torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), device)
    return fullsize.inference(layer, empty(1, 16384, 512))


def wide_batched_linear(device):
    """The batch times the weight has 2^32 elements."""
    layer = fullsize.build(lambda: torch.nn.Linear(8192, 8192), device)
    return fullsize.inference(layer, empty(64, 64, 8192))


def step(name):
    run = (globals().get(name) or getattr(fullsize, name))(DEVICE)
    seen = [softdml.counters()]
    # `istft` reads a flag until its window has passed once, and in dry mode that flag is unwritten memory.
    for _ in range(5 if name == "full_spectral_mask" else 2):
        run()
        seen.append(softdml.counters())
    return {
        "to_host": seen[2]["device_to_host_bytes"] - seen[0]["device_to_host_bytes"],
        "steady_copies": seen[-1]["device_to_host_copies"] - seen[-2]["device_to_host_copies"],
        "peak": max(counters["memory"] for counters in seen),
    }


def refusals():
    column, image = empty(2**16, 1), empty(1, 1, 2**13, 2**13)
    calls = {
        "empty": lambda: empty(2**30).zero_(),
        "empty bfloat16": lambda: empty(2**31, dtype=torch.bfloat16) * 2,
        "empty past the device": lambda: empty(2**32),
        "zeros": lambda: torch.zeros(2**30, device=DEVICE),
        "view of empty": lambda: empty(2**30)[:4],
        "download of empty": lambda: empty(2**30).cpu(),
        "elements": lambda: empty(2**16, 2**16 + 1, dtype=torch.uint8),
        "product": lambda: column @ column.t(),
        "broadcast": lambda: column + column.t(),
        "where": lambda: torch.where(column > 0, column, column.t()),
        "full": lambda: torch.full((2**31,), 1.0, device=DEVICE),
        "embedding": lambda: F.embedding(empty(2**16, dtype=torch.int64), column.t()),
        "convolution": lambda: F.conv2d(image, empty(16, 1, 1, 1)),
        "repeat": lambda: column.repeat(1, 2**16),
        "copy of an expanded tensor": lambda: column.expand(-1, 2**16).contiguous(),
        "sum of an expanded tensor": lambda: column.expand(-1, 2**17).sum(),
    }
    for dtype in (torch.float16, torch.bfloat16):  # As `from_pretrained` warms the allocator up.
        empty(5 * 2**29, dtype=dtype), empty(2 * 10**9 + 10**8, dtype=dtype)
    seen = {}
    for name, call in calls.items():
        try:
            seen[name] = str(call().shape)
        except torch.cuda.OutOfMemoryError as error:
            seen[name] = str(error)
    return {"errors": seen, "rows": list(column.expand(-1, 2**17).sum(1).shape), "cpu": autoshim.report().cpu_calls}


if __name__ == "__main__":
    autoshim.enable(report=False)
    print(json.dumps(refusals() if sys.argv[1] == "refusals" else step(sys.argv[1])))
