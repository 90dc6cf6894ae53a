"""The CPU route is right for every form of op."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, routes, with_gradients

import autoshim

POLICY = """
[[rule]]
op = ["add", "mul", "remainder", "sort", "cat", "native_batch_norm", "eye", "index", "convolution_overrideable",
      "convolution_backward_overrideable", "_foreach_add", "uniform", "matmul", "clamp"]
route = "cpu"
"""


@pytest.fixture(autouse=True)
def forced_to_the_cpu(enable):
    enable(POLICY)


def batch_norm(x, mean, variance):
    return F.batch_norm(x, mean, variance, training=True)


def sort_into(x):
    return tuple(torch.sort(x, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64))))


@pytest.mark.parametrize(
    ("op", "function", "inputs"),
    [
        ("add", lambda x, y: x.add_(y), (rand(2, 3), rand(3))),
        ("add", lambda x, y: x.t()[1:].add_(y), (rand(2, 3), rand(2))),
        ("add", lambda x: torch.add(x, x, out=x), (rand(4),)),
        ("add", lambda x: torch.add(x, 1, out=x.new_empty(0)), (rand(2, 3),)),
        ("add", lambda x: x + torch.tensor(2.0), (rand(3),)),
        ("mul", lambda x: x * 0.5, (rand(3, dtype=torch.int64),)),
        ("remainder", lambda x: x % 70000.0, (rand(3).abs().half(),)),
        ("clamp", lambda x, top: x.clamp(None, top), (rand(3), rand(3, seed=1))),
        ("sort", lambda x: tuple(x.sort()), (rand(2, 5),)),
        ("sort", sort_into, (rand(2, 5),)),
        ("cat", lambda x, y: torch.cat([x, y, x]), (rand(2), rand(3))),
        ("index", lambda x, i: x[:, i], (rand(2, 5), torch.tensor([4, 0]))),
        ("index", lambda x: x[torch.tensor([1, 0])], (rand(2, 5),)),
        ("_foreach_add", lambda x, y: torch._foreach_add_([x, y], 2.0) and None, (rand(2), rand(3))),
        ("native_batch_norm", batch_norm, (rand(4, 3), rand(3), rand(3).abs())),
        ("eye", lambda x: torch.eye(3, device=x.device), (rand(1),)),
        ("matmul", with_gradients(torch.matmul), (rand(2, 2, 3).requires_grad_(), rand(3, 4).requires_grad_())),
        (
            "convolution_backward_overrideable",
            with_gradients(F.conv2d),
            tuple(x.requires_grad_() for x in (rand(1, 2, 5, 5), rand(3, 2, 3, 3), rand(3))),
        ),
    ],
)
def test_it_gives_and_writes_what_the_cpu_does(device, op, function, inputs):
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, function, *inputs)
    assert routes(profile)[op] == "cpu"


def test_it_returns_the_very_tensors_that_it_wrote(device):
    x, out = rand(3).to(device), torch.empty(3, device=device)
    version = x._version
    assert x.add_(1) is x
    assert x._version == version + 1
    assert torch.add(x, x, out=out) is out


def test_it_draws_from_the_generator_that_it_is_given(device):
    def draw(place):
        return torch.empty(4, device=place).uniform_(generator=torch.Generator().manual_seed(3))

    torch.testing.assert_close(draw(device).cpu(), draw("cpu"))


def test_it_works_under_a_default_device(device):
    with torch.device(device):
        assert_same_as_cpu(device, lambda x: (x + 1).sort().values, rand(5))


def test_a_programs_own_mistakes_still_raise(device):
    x = rand(3).to(device)
    with pytest.raises(RuntimeError, match="must match the size"):
        x + rand(4).to(device)
    with pytest.raises(RuntimeError, match="same device"):
        x + rand(3)
    with pytest.raises(RuntimeError, match="can't be cast"):
        x.long().add_(x)
