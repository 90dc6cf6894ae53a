"""A flow network that makes the frame between two others.

Run with `--bare`, the process dies with no traceback, only `Check failed: rank <= DML_TENSOR_DIMENSION_COUNT_MAX`.
No tensor here has more than four dimensions: the culprit is an ordinary PReLU. Past that, DirectML's bilinear
resize would be silently wrong and its `grid_sample` would run on the CPU. autoshim keeps all three on the device.
"""

import sys

import torch
import torch.nn.functional as F
import torch_directml
from torch import nn

import autoshim

if "--bare" not in sys.argv:
    autoshim.enable()


def warp(frame, flow):
    height, width = frame.shape[2:]
    xs = torch.linspace(-1, 1, width, device=frame.device).expand(height, width)
    ys = torch.linspace(-1, 1, height, device=frame.device)[:, None].expand(height, width)
    grid = torch.stack([xs, ys], -1) + flow.permute(0, 2, 3, 1)
    return F.grid_sample(frame, grid, padding_mode="border", align_corners=True)


@torch.no_grad()
def middle_frame(device):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(6, 8, 3, 2, 1), nn.PReLU(8), nn.Conv2d(8, 2, 3, 2, 1)).to(device)
    first, last = torch.rand(1, 3, 32, 32).to(device), torch.rand(1, 3, 32, 32).to(device)
    flow = F.interpolate(net(torch.cat([first, last], 1)), scale_factor=4, mode="bilinear")
    return (warp(first, flow) + warp(last, -flow)) / 2


frame = middle_frame(torch_directml.device())
print("middle frame:", list(frame.shape), "on", frame.device)
torch.testing.assert_close(frame.cpu(), middle_frame("cpu"), rtol=1e-4, atol=1e-4)
print("The same as on the CPU.")
