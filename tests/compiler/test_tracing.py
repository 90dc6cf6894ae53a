"""What current libraries do inside their loops over layers is traced as one graph, on torch 2.4 too."""

import contextvars
import copy
import os

import pytest
import torch
from support import rand
from torch import nn

from autoshim import compiler

pytestmark = pytest.mark.directml

SCALE = contextvars.ContextVar("scale", default=2)


def graphs_for(compiled, function, device):
    """Compare three calls with the CPU's, and return the number of graphs that the last one ran."""
    for seed in range(3):
        x, before = rand(2, 4, seed=seed), compiler.current[0].graphs_run
        torch.testing.assert_close(compiled(x.to(device)).cpu(), function(x))
    return compiler.current[0].graphs_run - before


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = x + 1
        for layer in self.layers[1:]:
            x = layer(x)
        return x


def test_a_slice_of_layers_is_one_graph_that_sees_a_new_layer(device):
    reference = Stack()
    model = copy.deepcopy(reference).to(device)
    compiled = torch.compile(model)
    assert graphs_for(compiled, reference, device) == 1
    model.layers.append(nn.Tanh()), reference.layers.append(nn.Tanh())
    assert graphs_for(compiled, reference, device) == 1


def test_a_slice_of_layers_that_outlives_the_graph_is_a_module_list(device):
    model = Stack().to(device)
    _, layers = torch.compile(lambda x: (x + 1, model.layers[:2]))(rand(4).to(device))
    assert type(layers) is nn.ModuleList and list(layers) == list(model.layers)[:2]


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers.append(nn.Sigmoid()),
        lambda layers: layers.insert(0, nn.Sigmoid()),
        lambda layers: layers.pop(1),
        lambda layers: layers._modules.move_to_end("0"),
    ],
)
def test_a_change_to_a_sequential_is_seen(change, device):
    reference = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model = copy.deepcopy(reference).to(device)
    compiled = torch.compile(lambda x: model(x))
    graphs_for(compiled, reference, device)
    change(model), change(reference)
    assert graphs_for(compiled, reference, device) == 1


def test_a_buffer_that_forward_replaces_is_read_back(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total = self.total + x.sum(0)
            return x * self.total

    graphs_for(torch.compile(Counting().to(device)), Counting(), device)


def test_an_unset_environment_variable_is_traced_and_guarded(device, monkeypatch):
    def factor():
        return int(os.environ.get("AUTOSHIM_TEST_FACTOR", "3"))

    def function(x):
        return (x + 1) * factor()

    compiled = torch.compile(function)
    assert graphs_for(compiled, function, device) == 1
    monkeypatch.setenv("AUTOSHIM_TEST_FACTOR", "5")
    graphs_for(compiled, function, device)


def test_a_registry_on_a_class_is_traced_and_guarded(device):
    class Registry:
        factors = {"first": 2}  # noqa: RUF012

    def function(x):
        return (x + 1) * registry.factors["first"]

    registry, compiled = Registry(), torch.compile(function)
    assert graphs_for(compiled, function, device) == 1
    Registry.factors["first"] = 3
    assert graphs_for(compiled, function, device) == 1


def test_a_module_has_no_name_and_its_method_has_a_function(device):
    def function(x):
        x = x + 1
        return layer.forward.__func__(layer, x) if getattr(layer, "__name__", None) is None else x

    layer = nn.Tanh()
    assert graphs_for(torch.compile(function), function, device) == 1


def scaled(x):
    token = SCALE.set(SCALE.get() + 1)
    try:
        return x * SCALE.get()
    finally:
        SCALE.reset(token)


def test_a_context_variable_is_traced_and_guarded(device):
    def function(x):
        return scaled(x + 1) + SCALE.get()

    compiled = torch.compile(function)
    assert graphs_for(compiled, function, device) == 1
    context = contextvars.copy_context()
    context.run(SCALE.set, 7)
    assert context.run(graphs_for, compiled, function, device) == 1


def test_a_context_variable_that_is_left_set_stays_set(device):
    def remember(value):
        SCALE.set(value)

    def function(x):
        remember(9)
        return x + 1

    context = contextvars.copy_context()
    with pytest.warns(UserWarning, match="ContextVar"):
        context.run(torch.compile(function), rand(4).to(device))
    assert context[SCALE] == 9
