"""Selecting by a mask stays on the device, and the host reads only the count."""

import math

import pytest
import torch
from support import assert_same_as_cpu, device_traffic, rand, with_gradients

import autoshim

pytestmark = pytest.mark.directml


def assigned(x, mask, accumulate=False):
    return x.clone().index_put_((mask,), x[mask] * 2, accumulate)


SELECTIONS = {
    "rows": lambda x, mask: x[mask],
    "a middle axis": lambda x, mask: x[:, mask[0]],
    "beside an index": lambda x, mask: x[mask, torch.tensor([-1])],
    "masked_select": lambda x, mask: x[..., 0].masked_select(mask[0]),
    "by places": lambda x, mask: x[torch.where(mask)],
    "assignment": assigned,
    "accumulation": lambda x, mask: assigned(x, mask, True),
}
MASKS = {"some": rand(4, 6, dtype=torch.bool), "none": torch.zeros(4, 6).bool(), "all": torch.ones(4, 6).bool()}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_and_its_gradient_are_the_cpus(name, mask, device, shimmed):
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, with_gradients(SELECTIONS[name]), rand(4, 6, 5).requires_grad_(), MASKS[mask])
        assert_same_as_cpu(device, SELECTIONS[name], rand(4, 6, 5, dtype=torch.int64) + 2**40, MASKS[mask])


@pytest.mark.parametrize("name", SELECTIONS)
def test_the_values_stay_on_the_device(name, device, shimmed):
    x, mask = rand(4, 6, 1000).to(device).requires_grad_(), MASKS["some"].to(device)
    mask.cpu()  # It reads the index checks that earlier tests have queued.
    with device_traffic() as traffic, autoshim.profile(max_cpu_calls=0):
        SELECTIONS[name](x, mask).sum().backward()
    assert traffic["device_to_host_bytes"] == 4 * traffic["device_to_host_copies"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (70_001,), (300, 1, 7), (2, 1, 3, 2, 2, 1, 3)])
def test_nonzero_finds_the_cpus_places(shape, dtype, device, shimmed):
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, torch.nonzero, (rand(*shape) * 2).long().to(dtype))


def test_nonzero_counts_what_float32_would_lose(device, shimmed):
    assert_same_as_cpu(device, torch.nonzero, torch.tensor([0, 2**32, -(2**63), 0, 1]))
    assert_same_as_cpu(device, torch.nonzero, torch.tensor([0, math.nan, -0.0, math.inf, 1e-30]))


def test_a_mask_on_the_cpu_makes_no_wait(device, shimmed):
    x = rand(4, 6).to(device)
    with device_traffic() as traffic:
        selected = x[MASKS["some"]]
    assert torch.equal(selected.cpu(), rand(4, 6)[MASKS["some"]]) and not traffic["device_to_host_copies"]


def test_a_mask_of_another_shape_raises(device, shimmed):
    with pytest.raises(IndexError, match="shape of the mask"):
        rand(4, 5).to(device)[MASKS["some"].to(device)]


def test_masked_scatter_reads_only_the_count(device, shimmed):
    """As a multimodal model puts an image's features among its tokens."""
    inputs = rand(4, 6, 50), MASKS["some"].unsqueeze(-1), rand(int(MASKS["some"].sum()), 50)
    with autoshim.profile(max_cpu_calls=0) as region:
        assert_same_as_cpu(device, torch.masked_scatter, *inputs)
    assert region.report.bytes_to_host == 4
    tokens, mask, features = (each.to(device) for each in inputs)
    with pytest.raises(RuntimeError, match="source"):
        tokens.masked_scatter(mask, features[1:])
