"""`wrap()` routes the calls on its tensors, with no `enable()`."""

import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same_as_cpu, python, rand, routes, script, with_gradients
from torch import nn

import autoshim
from autoshim import ShimTensor


def wrapped(function):
    return lambda *inputs: function(*(x if x.is_cpu else autoshim.wrap(x) for x in inputs))


@pytest.mark.directml
@pytest.mark.parametrize(
    ("function", "shape", "op", "route"),
    [
        (lambda x: torch.lerp(x, x * x, 0.3), (3,), "lerp", "rewrite"),
        (lambda x: (x * x[:1]).sum(3), (2, 1, 3, 2, 2, 2), "sum", "reshape"),
        (lambda x: x.erfinv(), (3,), "erfinv", "cpu"),
        (lambda x: torch.fft.rfft(x).abs(), (8,), "_fft_r2c", "rewrite"),
        (lambda x: torch.fft.rfft(x.double()).abs().float(), (8,), "_fft_r2c", "host"),
        (lambda x: (x.bfloat16() * 3).float(), (8,), "mul", "cast"),
    ],
)
def test_each_route_works_forward_and_backward(device, function, shape, op, route):
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, with_gradients(wrapped(function)), rand(*shape).requires_grad_())
    assert routes(profile)[op] == route


@pytest.mark.directml
def test_the_users_policy_applies_to_wrapped_tensors_only(tmp_path, backend):
    policy = script(tmp_path, '[[rule]]\nop = ["tanh", "tanh_backward"]\nroute = "cpu"', "policy.toml")
    program = f"""
        import torch, autoshim, {backend.name}

        x = torch.ones(3, device="{backend.device()}", requires_grad=True)
        x.tanh().sum().backward()
        assert not autoshim.report().rows
        autoshim.wrap(x).tanh().sum().backward()
        rows = {{row.op: (row.route, row.calls) for row in autoshim.report().rows}}
        assert rows["aten::tanh"] == rows["aten::tanh_backward"] == ("cpu", 1), rows
        torch.testing.assert_close(x.grad.cpu(), 2 / torch.ones(3).cosh() ** 2)
    """
    done = python(script(tmp_path, program), env={"AUTOSHIM_POLICY": str(policy)})
    assert done.returncode == 0, done.stderr


def test_results_stay_wrapped_until_they_leave_the_device(device):
    plain = rand(3).to(device)
    x = autoshim.wrap(plain)
    assert all(isinstance(result, ShimTensor) for result in (x + 1, plain * x, x[1:], x > 0, *x.sort(), x.new_ones(2)))
    assert type(plain) is type(x.cpu()) is torch.Tensor
    assert autoshim.wrap(x) is x


def test_the_wrapped_tensor_and_the_original_share_values_and_gradients(device):
    plain = rand(3).to(device).requires_grad_()
    x = autoshim.wrap(plain)
    (x * x).sum().backward()
    assert type(plain.grad) is torch.Tensor
    assert plain.grad.tolist() == x.grad.tolist() == (2 * rand(3)).tolist()
    torch.optim.SGD([x], lr=0.5).step()
    assert plain.tolist() == [0, 0, 0]


def tied_net():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.SiLU(), nn.Linear(4, 4))
    net[3].weight = net[0].weight
    return net


def train(net, optimizer, x):
    for _ in range(2):
        optimizer.zero_grad()
        F.mse_loss(net(x), x).backward()
        optimizer.step()
    return {name: value.cpu() for name, value in net.state_dict().items()}


def test_a_module_can_be_wrapped_before_it_moves(device):
    net, reference = autoshim.wrap(tied_net()), tied_net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    net.to(device)
    assert net[3].weight is net[0].weight
    want = train(reference, torch.optim.SGD(reference.parameters(), lr=0.1), rand(5, 4))
    torch.testing.assert_close(train(net, optimizer, rand(5, 4).to(device)), want)


def test_wrapping_a_module_keeps_its_parameters_and_their_optimizer(device):
    net, reference = tied_net()[:3].to(device), tied_net()[:3]
    optimizer, weight = torch.optim.SGD(net.parameters(), lr=0.1), net[0].weight
    assert autoshim.wrap(net) is net
    assert net[0].weight is weight
    assert isinstance(weight, ShimTensor)
    want = train(reference, torch.optim.SGD(reference.parameters(), lr=0.1), rand(5, 4))
    torch.testing.assert_close(train(net, optimizer, rand(5, 4).to(device)), want)


def test_a_module_without_parameters_is_routed_by_its_inputs(device):
    assert isinstance(autoshim.wrap(nn.Tanh())(rand(2).to(device)), ShimTensor)


class Masked(nn.Module):
    def forward(self, x, notes):
        positions = torch.arange(x.size(1), device=x.device)
        mask = torch.full((x.size(1),), 0.5, device=x.device) * (positions.flip(-1) > 1)  # None of this meets `x`.
        notes.append("seen")
        return x + mask


def test_what_a_module_makes_from_nothing_is_routed_too(device):
    net, notes = autoshim.wrap(nn.ModuleList([Masked()])), []
    for part in (net[0], copy.deepcopy(net)[0]):
        torch.testing.assert_close(part(rand(2, 4).to(device), notes).cpu(), Masked()(rand(2, 4), []))
    assert notes == ["seen"] * 2
    assert list(inspect.signature(net[0].forward).parameters) == ["x", "notes"]


def test_ops_that_a_backend_may_implement_above_autograd_work(device):
    def compute(x):
        return F.max_pool2d(F.linear(x, x).relu()[None, None], 2)

    assert_same_as_cpu(device, with_gradients(wrapped(compute)), rand(4, 3).requires_grad_())


def test_ops_with_several_results_work(device):
    def compute(x):
        out = torch.topk(x.detach(), 2, out=(x.new_empty(0), x.new_empty(0, dtype=torch.int64)))
        return F.cross_entropy(x, x.argmax(1)) + x.max(1).values + x.sort().values[:, 0] + out[0][:, 0]

    assert_same_as_cpu(device, with_gradients(wrapped(compute)), rand(3, 4).requires_grad_())


def test_a_wrapped_module_is_saved_without_a_trace(device):
    file, net = io.BytesIO(), tied_net().eval()
    want = net(rand(2, 4))
    torch.save(autoshim.wrap(net).to(device), file)
    assert b"autoshim" not in file.getvalue()
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(rand(2, 4)), want)


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="a tensor or a module, not list"):
        autoshim.wrap([torch.ones(1)])


@pytest.mark.directml
def test_the_example_mends_a_crash():
    example = ROOT / "examples" / "wrap_one_module.py"
    bare, mended = python(example, "--bare"), python(example)
    assert bare.returncode != 0
    assert "Check failed" in bare.stderr
    assert mended.returncode == 0, mended.stderr
