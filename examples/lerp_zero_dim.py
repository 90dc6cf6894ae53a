"""`lerp` between a single number and a table, in every combination, with gradients.

Run with `--bare`, each call goes to the CPU and back. autoshim keeps it on the device, and each gradient has the shape
of its input: a 0-dim input gets a 0-dim gradient.
"""

import sys

import torch
import torch_directml

import autoshim

if "--bare" not in sys.argv:
    autoshim.enable()


def blend(device, start, end):
    start, end = (torch.tensor(values, device=device, requires_grad=True) for values in (start, end))
    result = torch.lerp(start, end, 0.25)
    result.sum().backward()
    return result.detach().cpu(), start.grad.cpu(), end.grad.cpu()


number, table = 2.0, [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]
for start, end in [(number, number + 4), (number, table), (table, number)]:
    got = blend(torch_directml.device(), start, end)
    print("result {}, gradients {} and {}".format(*(list(tensor.shape) for tensor in got)))
    torch.testing.assert_close(got, blend("cpu", start, end))
print("The same as on the CPU.")
