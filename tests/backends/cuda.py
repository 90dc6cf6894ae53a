"""Calls that the CPU answers and bare CUDA refuses."""

import torch
import torch.nn.functional as F
from support import rand

IDS = torch.tensor([[0, 1, 1], [1, 0, 1]])


def ints(*shape, seed=0, dtype=torch.int64):
    return rand(*shape, dtype=dtype, seed=seed)


def widened(function):
    """For an op that the CPU refuses in float16 too: there it is made in float32, and rounded."""
    return lambda *inputs: function(*(x.float() for x in inputs)).half() if inputs[0].is_cpu else function(*inputs)


def solve_hermitian(factors, pivots, right):
    return torch.linalg.ldl_solve(factors, pivots, right, hermitian=True)


FACTORS = torch.linalg.ldl_factor(torch.tensor([[4, 1j], [-1j, 3]]), hermitian=True)

#: By name, a function and its inputs on the CPU.
FAULTS = {
    "int64 matmul past 2^53": (torch.matmul, ints(2, 3, 4) * 2**28 + 1, ints(4, 5, seed=1) * 2**27 + 1),
    "int8 bmm that wraps": (torch.bmm, ints(2, 3, 9, dtype=torch.int8) * 9, ints(2, 9, 2, seed=1, dtype=torch.int8)),
    "int32 linear": (F.linear, *(ints(*shape, dtype=torch.int32) for shape in [(2, 3), (4, 3), (4,)])),
    "int64 mv": (torch.mv, ints(3, 4), ints(4)),
    "int64 dot": (torch.dot, ints(4), ints(4, seed=1)),
    "int64 einsum": (lambda a, b: torch.einsum("bij,bjk->ik", a, b), ints(2, 3, 4), ints(2, 4, 2)),
    "int64 conv2d": (F.conv2d, ints(1, 2, 5, 5), ints(3, 2, 3, 3), ints(3)),
    "int64 conv_transpose1d": (F.conv_transpose1d, ints(1, 2, 5), ints(2, 3, 3)),
    "int64 max_pool2d": (lambda x: F.max_pool2d(x, 2), ints(1, 2, 4, 4)),
    "uint8 bilinear": (lambda x: F.interpolate(x, (3, 5), mode="bilinear"), ints(1, 3, 4, 4, dtype=torch.uint8)),
    "uint16 product that wraps": (lambda x: x * x, torch.tensor([3, 40000, 65535], dtype=torch.uint16)),
    "uint64 xor": (torch.bitwise_xor, *torch.tensor([[2**63 + 5, 7], [9, 2**64 - 1]], dtype=torch.uint64)),
    "uint32 sort": (torch.msort, torch.tensor([2**32 - 1, 0, 7], dtype=torch.uint32)),
    "float8 abs": (lambda x: x.abs().float(), rand(5, dtype=torch.float8_e4m3fn)),
    "float16 igamma": (torch.igamma, rand(4, dtype=torch.float16) + 2, rand(4, dtype=torch.float16, seed=1) + 2),
    "float16 cdist": (widened(torch.cdist), rand(3, 4, dtype=torch.float16), rand(2, 4, dtype=torch.float16, seed=1)),
    "float16 singular values": (widened(lambda x: torch.linalg.svd(x).S), rand(3, 3, dtype=torch.float16)),
    "bfloat16 histc": (lambda x: x.histc(50), rand(99, dtype=torch.bfloat16)),
    "bool scatter_reduce": (lambda x, i: x.scatter_reduce(0, i, ~x, "amax"), rand(2, 3, dtype=torch.bool), IDS),
    "lstsq by SVD": (lambda a, b: torch.linalg.lstsq(a, b, driver="gelsd").solution, rand(4, 2), rand(4, 1, seed=1)),
    "Hermitian ldl_solve": (solve_hermitian, *FACTORS, rand(2, 1, dtype=torch.complex64)),
    "histogram": (lambda x: tuple(torch.histogram(x, 4)), rand(20)),
}
