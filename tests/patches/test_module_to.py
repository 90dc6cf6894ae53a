"""Moving a module, or assigning to `.data`, keeps every Parameter the same object."""

import weakref

import pytest
import torch
from support import rand
from torch import nn

from autoshim import AutoshimError

pytestmark = pytest.mark.usefixtures("shimmed")


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


def train(model, optimizer, place):
    for _ in range(2):
        optimizer.zero_grad()
        model(rand(4, 3).to(place)).square().sum().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def test_ties_and_an_earlier_optimizer_survive_the_move(device):
    def run(place):
        model = tied()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.to(place)
        assert model[0].weight is model[2].weight
        return train(model, optimizer, place)

    torch.testing.assert_close(run(device), run("cpu"))


def test_parameters_keep_their_gradients_attributes_and_hooks_both_ways(device):
    model, seen = tied(), []
    weight = model[0].weight
    weight.label = "no decay"
    weight.register_hook(lambda gradient: seen.append(gradient.device.type))
    weight.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter is weight))
    weight.grad = torch.ones(3, 3)
    for times, place in enumerate((device, torch.device("cpu")), start=2):
        model.to(place)
        assert model[2].weight is weight
        assert (type(weight), weight.label, weight.device.type) == (nn.Parameter, "no decay", place.type)
        weight.sum().backward()
        torch.testing.assert_close(weight.grad.cpu(), torch.full((3, 3), float(times)))
    assert seen == [device.type, True, "cpu", True]


def test_a_view_or_weak_reference_does_not_stop_the_move(device):
    model = tied()
    weight = model[0].weight
    row, reference = weight[1], weakref.ref(weight)
    model.to(device)
    assert model[0].weight is model[2].weight is reference()
    torch.testing.assert_close(weight.detach().cpu()[1], row.detach())


@pytest.mark.directml
def test_a_graph_from_before_the_move_still_delivers_its_gradients(device):
    model, reference = tied(), tied()
    loss = model(rand(4, 3)).sum()
    model.to(device)
    loss.backward()
    reference(rand(4, 3)).sum().backward()
    assert model[0].weight.grad.device.type == device.type
    torch.testing.assert_close(model[0].weight.grad.cpu(), reference[0].weight.grad)


def test_a_lazy_module_can_move_before_it_has_weights(device):
    layer = nn.LazyLinear(2).to(device)
    assert layer(rand(4, 3).to(device)).shape == (4, 2)
    assert (type(layer.weight), layer.weight.device.type) == (nn.Parameter, device.type)


def test_a_move_that_fails_midway_keeps_the_parameters_that_had_moved(device):
    layer = nn.Linear(3, 2)
    weight = layer.weight

    def only_matrices(tensor):
        if tensor.dim() == 1:
            raise MemoryError
        return tensor.to(device)

    with pytest.raises(MemoryError):
        layer._apply(only_matrices)
    assert layer.weight is weight
    assert (weight.device.type, layer.bias.device.type) == (device.type, "cpu")


def test_a_move_to_meta_leaves_the_old_parameters_their_values(device):
    layer = nn.Linear(3, 2).to(device)
    weight = layer.weight
    layer.to("meta")
    assert (weight.device.type, layer.weight.device.type) == (device.type, "meta")


@pytest.mark.parametrize("kind", [torch.Tensor.clone, nn.Parameter])
def test_data_can_be_assigned_across_devices(device, kind):
    tensor, new = kind(rand(2, 3)), rand(4, seed=1).to(device)
    tensor.data = new
    new.mul_(2)
    assert tensor.device.type == device.type
    tensor.data = tensor.data.cpu()
    assert tensor.requires_grad == (kind is nn.Parameter)
    torch.testing.assert_close(tensor.detach(), rand(4, seed=1) * 2)


def test_integer_data_is_still_refused_for_a_parameter(device):
    parameter = nn.Parameter(rand(2))
    with pytest.raises(RuntimeError, match="floating point"):
        parameter.data = torch.arange(2).to(device)
    torch.testing.assert_close(parameter.detach(), rand(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_moves_and_trains(device):
    def run(place):
        torch.manual_seed(0)
        model = torch.jit.script(nn.Linear(3, 2)).to(place)
        return train(model, torch.optim.SGD(model.parameters(), lr=0.1), place)

    torch.testing.assert_close(run(device), run("cpu"))


@pytest.mark.directml
def test_ties_and_hooks_survive_a_move_under_the_profiler(device):
    def run(place):
        with torch.profiler.profile(record_shapes=True):
            model = tied()
            model[0].weight.label = "no decay"
            model[0].weight.register_hook(lambda gradient: gradient * 2)
            model.to(place).cpu().to(place)
        assert model[0].weight is model[2].weight and model[0].weight.label == "no decay"
        return train(model, torch.optim.SGD(model.parameters(), lr=0.1), place)

    torch.testing.assert_close(run(device), run("cpu"))


@pytest.mark.directml
def test_an_optimizer_or_graph_from_before_a_move_under_the_profiler_raises(device):
    with torch.profiler.profile(record_shapes=True):
        model = tied()
        optimizer, loss = torch.optim.SGD(model.parameters(), lr=0.1), model(rand(4, 3)).sum()
        model.to(device)
    for use in (optimizer.step, optimizer.zero_grad, loss.backward):
        with pytest.raises(AutoshimError, match="Move the module before the profiler starts"):
            use()


def test_a_module_can_be_made_and_converted_in_inference_mode(device):
    with torch.inference_mode():
        model = tied().to(device, torch.bfloat16).cpu().to(device, torch.float32)
        torch.testing.assert_close(model(rand(4, 3).to(device)).cpu(), tied().bfloat16().float()(rand(4, 3)))
