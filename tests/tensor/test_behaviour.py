"""A ShimTensor of any kind behaves as a tensor does."""

import copy
import io
import pickle
import threading

import pytest
import torch
from support import assert_same_as_cpu, rand, routes, with_gradients
from torch import nn

import autoshim
from autoshim import ShimTensor

pytestmark = pytest.mark.usefixtures("stand_ins")


@pytest.fixture(params=[torch.bfloat16, torch.float64, torch.complex64, torch.float32], ids=str)
def dtype(request):
    return request.param


def shimmed(tensor):
    """A float32 tensor becomes a ShimTensor by `wrap()`. The others are stand-ins already."""
    return autoshim.wrap(tensor) if tensor.dtype == torch.float32 and not tensor.is_cpu else tensor


@pytest.fixture
def values(dtype):
    return rand(3, 4, dtype=dtype)


@pytest.fixture
def tensor(values, device):
    return shimmed(values.to(device))


def test_it_has_the_dtype_and_device_that_were_asked_for(tensor, dtype, device):
    assert isinstance(tensor, ShimTensor)
    assert (tensor.dtype, tensor.device, tensor.shape, tensor.itemsize) == (dtype, device, (3, 4), dtype.itemsize)
    assert type(tensor.cpu()) is torch.Tensor


def test_writes_through_views_reach_every_alias(device, values):
    def compute(x):
        x = shimmed(x)
        row, columns = x[1], x.t().split(2)
        row.mul_(2)
        columns[1][0, 1:] = 7
        x.detach().view(-1)[0] += 1
        x.data[2, 3] = 0.5
        x[torch.tensor([0], device=x.device)] = row * 1
        return x, row, columns

    assert_same_as_cpu(device, compute, values)


def test_its_shape_can_change_in_place(device, values):
    def compute(x):
        x = shimmed(x)
        out, other = x.new_empty(0), x.new_empty(0)
        torch.mul(x, 2, out=out)
        other.set_(x)
        return x.clone().t_().unsqueeze_(0), x.clone().resize_(2, 2), out, other

    assert_same_as_cpu(device, compute, values)


def test_gradients_flow_through_a_write_to_a_view(device, values):
    def compute(x):
        y = shimmed(x) * 2
        y[1].mul_(3)
        return y

    assert_same_as_cpu(device, with_gradients(compute), values.requires_grad_())


def test_it_has_second_derivatives(device, values):
    def compute(x):
        (slope,) = torch.autograd.grad((shimmed(x) ** 2).sum().real, x, create_graph=True)
        return slope

    assert_same_as_cpu(device, with_gradients(compute), values.requires_grad_())


def test_autograd_notices_a_saved_tensor_that_was_overwritten(tensor):
    result = tensor.requires_grad_().exp()
    result.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().real.backward()


def test_it_works_in_inference_mode(device, values):
    def compute(x):
        x = shimmed(x)
        with torch.inference_mode():
            y = nn.functional.linear(x, x).reshape(-1)[1:]
            y += x[0, 0].item()
        return y, y.to(torch.complex128)

    assert_same_as_cpu(device, compute, values)


def test_data_can_be_assigned(tensor, values, device):
    parameter = nn.Parameter(tensor)
    for new in (values[:2].to(device), rand(5).to(device), rand(2, dtype=torch.bfloat16).to(device), rand(3)):
        parameter.data = new
        assert (parameter.dtype, parameter.device, parameter.shape) == (new.dtype, new.device, new.shape)
        new.add_(1)
        torch.testing.assert_close((parameter * 2).detach().cpu(), new.cpu() * 2)
    assert isinstance(parameter, nn.Parameter)
    assert parameter.requires_grad


def test_a_parameter_can_be_rebuilt_from_its_type(tensor):
    rebuilt = type(nn.Parameter(tensor))(tensor * 2, requires_grad=False)
    assert isinstance(rebuilt, nn.Parameter)
    assert rebuilt.equal(tensor * 2)


def test_python_can_read_it(tensor, values):
    assert tensor.tolist() == torch.Tensor.tolist(tensor) == values.tolist()
    assert tensor[1, 2].item() == values[1, 2].item()
    assert complex(tensor[1, 2]) == complex(values[1, 2])
    assert f"{tensor[0, 0]:.3f}" == f"{values[0, 0]:.3f}"
    assert bool(tensor[0, 0])
    assert (tensor.real.double().numpy(force=True) == values.real.double().numpy()).all()
    with pytest.raises(TypeError, match=r"Use Tensor.cpu\(\)"):
        tensor.numpy()


def test_it_prints_as_a_tensor_on_the_device(device):
    x = torch.tensor([0.5, -2], dtype=torch.bfloat16, device=device)
    plain = f"tensor([ 0.5000, -2.0000], device='{device}', dtype=torch.bfloat16"
    assert str(x) == f"{x}" == plain + ")"
    assert "".join(repr(nn.Parameter(x)).split()) == "".join(
        f"Parameter containing:{plain},requires_grad=True)".split()
    )
    assert repr(x.requires_grad_() * 1).endswith("grad_fn=<MulBackward0>)")


def test_it_can_be_read_in_a_backward_hook(tensor):
    seen = []
    tensor.requires_grad_().register_hook(lambda gradient: seen.append((gradient.tolist(), repr(gradient)[:7])))
    tensor.sum().real.backward()
    assert seen == [([[1] * 4] * 3, "tensor(")]


def test_a_deep_copy_is_independent_and_keeps_ties(tensor, values):
    parameter = nn.Parameter(tensor)
    parameter.note = ["kept"]
    first, second = copy.deepcopy([parameter, parameter])
    tensor.zero_()
    assert first is second
    assert isinstance(first, nn.Parameter)
    assert (type(first), first.device, first.requires_grad, first.note) == (ShimTensor, tensor.device, True, ["kept"])
    assert first.detach().cpu().equal(values)


def test_a_checkpoint_holds_plain_tensors(tensor, values):
    file = io.BytesIO()
    torch.save({"tensor": tensor, "row": tensor[1], "parameter": nn.Parameter(tensor)}, file)
    assert b"autoshim" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
    assert [type(each) for each in loaded.values()] == [torch.Tensor, torch.Tensor, nn.Parameter]
    torch.testing.assert_close(loaded, {"tensor": values, "row": values[1], "parameter": values})
    assert pickle.loads(pickle.dumps(tensor)).cpu().equal(values)


def test_it_works_in_another_thread(tensor, values):
    results = []
    thread = threading.Thread(target=lambda: results.append((tensor * 2).cpu()))
    thread.start()
    thread.join()
    assert results[0].equal(values * 2)


@pytest.mark.parametrize("change", [autoshim.disable, lambda: autoshim.enable(builtin=False, report=False)])
def test_it_outlives_the_policy_that_made_it(tensor, values, enable, change):
    enable()
    change()
    result = torch.cat([tensor * 2, torch.zeros_like(tensor)])
    assert result.cpu().equal(torch.cat([values * 2, torch.zeros_like(values)]))


def test_it_can_become_another_subclass(tensor, values):
    class Tagged(torch.Tensor):
        def halved(self):
            return self / 2

    tagged = tensor.requires_grad_().as_subclass(Tagged)
    results = tagged.halved()[1:], tagged.abs().float(), tagged.abs().float().to(values.dtype)
    assert all(isinstance(result, Tagged) for result in results)
    want = values[1:] / 2, values.abs().float(), values.abs().float().to(values.dtype)
    torch.testing.assert_close([result.as_subclass(torch.Tensor).detach().cpu() for result in results], list(want))
    results[0].sum().real.backward()
    assert tensor.grad[1].tolist() == [0.5] * 4


def test_a_rule_on_a_composite_op_serves_it_too(device, values, enable, policy_file):
    enable(policy_file.read_text(encoding="utf-8") + '[[rule]]\nop = "matmul"\nroute = "cpu"')

    def compute(x):
        x = shimmed(x)
        return x @ x.t(), torch.matmul(x.t(), x, out=x.new_empty(0))

    with autoshim.profile() as profile:
        assert_same_as_cpu(device, compute, values)
    assert routes(profile)["matmul"] == "cpu"


def test_gradients_flow_through_as_strided_of_a_slice(device):
    def compute(x):
        rows = x[1:]
        return rows.as_strided((2, 2), (1, 4), rows.storage_offset() + 1) * 2

    assert_same_as_cpu(device, with_gradients(compute), rand(3, 4, dtype=torch.bfloat16).requires_grad_())
