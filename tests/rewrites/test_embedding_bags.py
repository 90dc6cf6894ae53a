"""Bags of embeddings stay on the device in every mode, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, with_gradients

import autoshim

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

INDICES, OFFSETS = torch.tensor([2, 0, 2, 1, 4, 4, 3, 2]), torch.tensor([0, 3, 3, 7, 8])


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32], ids=str)
def test_maxima_and_learned_weights(options, index_dtype, device):
    def maxima(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode="max", **options)

    def weighted(table, indices, offsets, weights):
        return F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights, **options)

    tied = (rand(5, 6) * 2).round().requires_grad_()
    inputs = tied, INDICES.to(index_dtype), OFFSETS.to(index_dtype)
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, with_gradients(maxima), *inputs)
        assert_same_as_cpu(device, with_gradients(weighted), *inputs, rand(8, seed=1).requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_maxima_of_special_values(dtype, device):
    table = torch.cartesian_prod(*[torch.tensor([math.nan, -math.inf, 1, math.inf], dtype=dtype)] * 3).T.contiguous()
    bags = torch.tensor([[0, 1, 2], [2, 1, 0]])
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, lambda table, bags: F.embedding_bag(bags, table, mode="max"), table, bags)
