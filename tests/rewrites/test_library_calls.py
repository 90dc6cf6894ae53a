"""Calls that detection models and mixtures of experts make."""

import pytest
import torch
from support import assert_same_as_cpu, rand, with_gradients

import autoshim

pytestmark = pytest.mark.usefixtures("shimmed")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("bins", "low", "high"), [(8, 0, 7), (8, 0, 8), (4, -8, 8), (32, -4, 4), (1, 2, 3), (2, 0, 0)], ids=str
)
def test_integers_are_counted_in_the_bins_that_floats_would_be(bins, low, high, dtype, device):
    def histogram(x):
        return x.double().histc(bins, low, high).to(dtype) if x.is_cpu else x.histc(bins, low, high)

    with autoshim.profile(max_cpu_calls=0):
        for values in (rand(5, 20, dtype=dtype), torch.full((3,), 2, dtype=dtype)):
            assert_same_as_cpu(device, histogram, values)


@pytest.mark.parametrize(("bins", "low", "high", "cause"), [(0, 0, 1, "bins must be"), (2, 3, 1, "max must be larger")])
def test_a_histogram_without_bins_is_refused(bins, low, high, cause, device):
    with pytest.raises(RuntimeError, match=cause):
        rand(4, dtype=torch.int32).to(device).histc(bins, low, high)


def boxes(kind):
    """Rows of an image's number and two corners, for images of 16 x 16 at a scale of one half."""
    corners, sizes = rand(40, 2, seed=1) * 14 + 8, rand(40, 2, seed=2).abs() * 20
    corners, sizes = {
        "overhanging": (corners, sizes + 2),
        "on the border": ((corners / 2).round() * 2, (sizes / 4).round() * 4 + 4),
        "thin": (corners, sizes / 8),
        "empty": (corners, sizes * 0),
        "inverted": (corners, sizes - 10),
    }[kind]
    return torch.cat([torch.arange(40)[:, None] % 2, corners, corners + sizes], 1)


@pytest.mark.directml
@pytest.mark.parametrize("kind", ["overhanging", "on the border", "thin", "empty", "inverted"])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("sampling_ratio", "size"), [(2, (2, 4)), (-1, (2, 4)), (-1, 1)], ids=str)
def test_roi_align_samples_where_torchvision_does(sampling_ratio, size, aligned, kind, device):
    from torchvision.ops import roi_align

    if kind == "inverted" and aligned and sampling_ratio < 0:
        pytest.skip("The CPU's kernel raises.")
    function = with_gradients(lambda image, rois: roi_align(image, rois, size, 0.5, sampling_ratio, aligned))
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, function, rand(2, 2, 8, 8).requires_grad_(), boxes(kind), rtol=0, atol=5e-5)


@pytest.mark.directml
@pytest.mark.parametrize("count", [0, 40])
def test_detection_in_float16_is_that_of_float32(count, device):
    from torchvision.ops import batched_nms, roi_align

    def detect(image, rois, scores):
        if image.is_cpu:
            image, rois, scores = image.float(), rois.float(), scores.float()
        return roi_align(image, rois, 2, 0.5, 2).half(), batched_nms(rois[:, 1:], scores, rois[:, 0].long(), 0.25)

    inputs = rand(2, 2, 8, 8), boxes("on the border")[:count], rand(count)
    assert_same_as_cpu(device, detect, *(x.half() for x in inputs), rtol=2e-3, atol=1e-4)
