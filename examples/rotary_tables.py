"""The tables that a language model builds at start-up: rotary angles, and powers of two.

Run with `--bare`, each power with a Python number as its base goes to the CPU, and a float64 `arange` raises.
autoshim gives the CPU's tables, and builds the float32 and integer ones on the device.
"""

import sys

import torch
import torch_directml

import autoshim

if "--bare" not in sys.argv:
    autoshim.enable()


def tables(device):
    t = torch.arange(12, device=device)
    rates = 10000 ** (-torch.arange(0, 16, 2, device=device) / 16)
    angles = torch.outer(t.float(), rates)
    exact_rates = 10000 ** (-torch.arange(0, 16, 2, device=device, dtype=torch.float64) / 16)
    return {"cos": angles.cos(), "sin": angles.sin(), "octaves": 2**t, "slopes": 2.0**-t, "exact": exact_rates}


built = {name: table.cpu() for name, table in tables(torch_directml.device()).items()}
print("2 ** t:", built["octaves"].tolist())
torch.testing.assert_close(built, tables("cpu"))
print("The same as on the CPU.")
