"""The OpenCL kernels that draw random numbers. The seed is fixed, and each bound is about five standard errors."""

import math

import pytest
import torch

pytest.importorskip("pyopencl")

from backends.opencl.buffers import queue, run

from autoshim.backends.dlprim.kernels.template import compiled, example
from autoshim.backends.dlprim.random_state import state
from autoshim.errors import AutoshimError

pytestmark = [pytest.mark.vulkan, pytest.mark.dlprim]

COUNT = 100_000
WEIGHTS = torch.tensor([0, 1e-30, 1, 2, 0, 5])


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    monkeypatch.setattr(state, "first_seed", lambda: 0)
    state.reset(0)


def test_philox_gives_its_authors_known_answer():
    words = queue().upload(torch.zeros(4, dtype=torch.int32))
    body = "vstore4(as_int4(philox(0x299F31D0A4093822, 0x0370734413198A2E, 0x85A308D3243F6A88)), 0, &y);"
    compiled(queue(), body, (), {"y": example((), torch.int32)})(words)
    got = [word % 2**32 for word in queue().download(words).tolist()]
    assert got == [
        0xD16CFE09,
        0x94FDCCEB,
        0x5001E420,
        0x24126EA1,
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "distribution"),
    [
        ("uniform_", (-1, 3), torch.distributions.Uniform(-1, 3)),
        ("normal_", (2, 3), torch.distributions.Normal(2, 3)),
        ("exponential_", (4,), torch.distributions.Exponential(4)),
    ],
)
def test_draws_follow_their_distribution_and_the_state(name, arguments, distribution):
    saved = state.get_rng_state()
    first, second = (run(name, torch.empty(COUNT), *arguments)[0] for _ in range(2))
    assert (distribution.cdf(first.sort().values) - torch.linspace(0, 1, COUNT)).abs().max() < 2.5 / math.sqrt(COUNT)
    assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 5 / math.sqrt(COUNT)
    state.set_rng_state(saved)
    assert torch.equal(run(name, torch.empty(COUNT), *arguments)[0], first)


def test_a_narrow_uniform_draw_stays_below_its_end():
    assert run("uniform_", torch.empty(COUNT, dtype=torch.bfloat16))[0].max() == 1 - 2**-8


@pytest.mark.parametrize(("p", "train", "kept"), [(0.25, True, 0.75), (1.0, True, 0), (0.5, False, 1)])
def test_dropout_scales_what_its_mask_keeps(p, train, kept):
    (result, mask), _ = run("native_dropout", torch.full((COUNT,), 3.0), p, train)
    assert mask.dtype == torch.bool and abs(mask.float().mean() - kept) <= 5 * math.sqrt(kept * (1 - kept) / COUNT)
    torch.testing.assert_close(result, mask * 3.0 / (kept or 1))


@pytest.mark.parametrize(("rows", "count", "replacement"), [(COUNT, 1, False), (1, COUNT, True), (COUNT, 3, False)])
def test_multinomial_draws_classes_in_proportion(rows, count, replacement):
    drawn = run("multinomial", WEIGHTS.repeat(rows, 1), count, replacement)[0]
    assert drawn.shape == (rows, count) and set(drawn.unique().tolist()) == {2, 3, 5}
    shares = (drawn[0] if replacement else drawn[:, 0]).bincount() / COUNT
    torch.testing.assert_close(shares, WEIGHTS / 8, rtol=0, atol=2.5 / math.sqrt(COUNT))
    assert replacement or (drawn.sort().values.diff() > 0).all()


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, 0])
@pytest.mark.parametrize("count", [1, 2])
def test_multinomial_refuses_what_is_no_distribution(bad, count):
    row = (WEIGHTS * bool(bad)).index_fill(0, torch.tensor(0), bad)
    with pytest.raises(AutoshimError, match="multinomial"):
        run("multinomial", torch.stack([WEIGHTS, row]), count)


def test_multinomial_finds_the_one_token_of_a_large_vocabulary():
    weights = torch.zeros(151936).index_fill(0, torch.tensor(140001), 1e-3)
    assert run("multinomial", weights, 1)[0].tolist() == [140001]
