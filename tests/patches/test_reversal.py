"""Patches leave nothing behind, and get along with an application's own."""

import copy
import functools
import pickle

import pytest
import torch
from support import rand
from torch import nn

import autoshim

pytestmark = pytest.mark.directml


def test_disabling_restores_everything_that_was_patched(enable, device):
    import safetensors.torch

    owners = [torch.Tensor, torch.UntypedStorage, nn.Module, nn.TransformerEncoder, torch.serialization, torch._utils]
    owners += [torch.utils.backend_registration, getattr(torch, device.type), safetensors, safetensors.torch]
    before = [dict(vars(owner)) for owner in owners]

    def changed():
        pairs = zip(owners, before, strict=True)
        return [any(old.get(name, owner) is not new for name, new in vars(owner).items()) for owner, old in pairs]

    enable()
    assert changed() == [True] * len(owners)
    autoshim.disable()
    assert not any(changed())
    x = rand(2, 2).to(device)
    with torch.autocast(device.type), pytest.raises(NotImplementedError, match="AutocastPrivateUse1"):
        x @ x


@pytest.mark.parametrize("first", ["application", "autoshim"])
def test_a_patch_of_the_application_works_during_and_after(enable, device, monkeypatch, first):
    calls = []

    def patch():
        original = nn.Module._apply

        @functools.wraps(original)
        def counting(module, *args, **kwargs):
            calls.append(module)
            return original(module, *args, **kwargs)

        nn.Module._apply = counting

    def keeps_identity():
        layer = nn.Linear(2, 2)
        weight = layer.weight
        kept = layer.to(device).weight is weight
        assert calls[-1] is layer
        return kept

    monkeypatch.setattr(nn.Module, "_apply", nn.Module._apply)
    for step in (patch, enable) if first == "application" else (enable, patch):
        step()
    assert keeps_identity()
    autoshim.disable()
    assert not keeps_identity()


def test_a_module_that_imported_a_patched_class_by_name_is_patched_the_next_time(enable, device, monkeypatch, tmp_path):
    import safetensors.torch

    enable()
    imported = safetensors.safe_open
    autoshim.disable()
    monkeypatch.setattr(safetensors.torch, "safe_open", imported)
    enable()
    safetensors.torch.save_file({"x": rand(3)}, tmp_path / "x.safetensors")
    assert safetensors.torch.load_file(tmp_path / "x.safetensors", device)["x"].device == device


def test_a_policy_can_switch_one_patch_off(enable, device):
    enable('[[patch]]\nname = "module_to"\nenabled = false')
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to(device).weight is not weight


@pytest.mark.parametrize("name", ["norm", "as_strided", "max"])
def test_a_module_that_holds_a_patched_function_can_be_copied_and_pickled(name, enable):
    enable()
    with torch.inference_mode():
        module = nn.Module()
    module.function = getattr(torch, name)
    assert copy.deepcopy(module).function is pickle.loads(pickle.dumps(module)).function is module.function
