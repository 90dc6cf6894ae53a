"""Class weights from NumPy, on a GPU that has no float64.

NumPy makes float64, and many integrated GPUs cannot compute in it. Run with `--bare` on such a GPU, scaling the weights
raises, and so does printing any float tensor. A GPU that has float64 does no better: DirectML computes in float32 and
says nothing. autoshim does this small sum exactly, on the host, and the program sees the dtype and device it asked for.

On the software device, `SOFTDML_FP64=0` takes float64 away.
"""

import sys

import numpy as np
import torch
import torch_directml

import autoshim

if "--bare" not in sys.argv:
    autoshim.enable()


def class_weights(device):
    counts = np.array([1200, 31, 7, 450, 96])
    weights = torch.from_numpy(1 / counts).to(device)
    return weights / weights.sum() * len(counts)


weights = class_weights(torch_directml.device())
print(weights)
print(weights.float())
torch.testing.assert_close(weights.cpu(), class_weights("cpu"), rtol=1e-14, atol=0)
print("The same as on the CPU.")
