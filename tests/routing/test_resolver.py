"""What `resolve` and `explain` say will serve a call is what does serve it."""

import contextlib
import random
import shutil
import warnings

import pytest
import torch
from support import ROOT, rand, routes
from torch.utils._pytree import tree_map_only

import autoshim
from autoshim._torch import opinfo
from autoshim.backends import descriptors, discovery
from autoshim.cli import main
from autoshim.dispatch.reroute import this_thread
from autoshim.policy import reader
from autoshim.routing.plan import Level
from autoshim.session import session


def sampled_calls(count):
    """A seeded choice of PyTorch's functions, with two calls of each."""
    for name in random.Random(0).sample(sorted(opinfo.names()), count):
        entry = opinfo.Entry(name)
        for _, (args, kwargs) in zip(range(2), entry.samples(torch.float32, False, 0), strict=False):
            yield entry.function(), args, kwargs


def test_the_route_that_serves_is_the_one_that_is_resolved(device, enable):
    seen = []

    def watch(installation):
        resolver = installation.router.resolver

        def layer(call, inner):
            op, text, resolved = call.op, str(call), resolver.resolve(call)
            listed = {(each.route, each.rule.source) for each in resolver.candidates(op)}

            def kernel(*args, **kwargs):
                if this_thread.reroute is not None:  # It is reported as part of the call that made it.
                    return inner(*args, **kwargs)
                with autoshim.profile() as profile:
                    result = inner(*args, **kwargs)
                row = next((row for row in profile.report.rows if row.op == op.label), None)
                seen.append((text, resolved, listed, row))
                return result

            return kernel

        for op in installation.hooked:
            if resolver.is_ruled(op) and not op.is_memory_op:
                installation.hook(op, layer, Level.ROUTER)

    calls = list(sampled_calls(60))
    enable()
    warnings.simplefilter("ignore")
    with session.instrumented(watch):
        for function, *arguments in calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)
            with contextlib.suppress(Exception):  # Some functions need CUDA, or a tensor that stays on the CPU.
                function(*args, **kwargs)

    by_first_choice = 0
    for text, resolved, listed, row in seen:
        first = resolved[0]
        assert (first.route, first.rule.source) in listed, f"`explain` omits the route of {text}"
        if row is None or row.rule == "learned from an error":
            assert first.route == "native", text
            by_first_choice += row is None
        else:
            assert (row.route, row.rule) in [(each.route, each.rule.source) for each in resolved], text
            # A formula may decline once it sees the call, and then the report must say so.
            assert row.route == first.route or row.reason != first.rule.reason or row.route != "cpu", text
            by_first_choice += row.route == first.route
    assert sum(row is not None for *_, row in seen) >= 3
    assert by_first_choice > 0.9 * len(seen) > 50


@pytest.mark.directml
def test_a_copy_of_the_shipped_policy_keeps_the_corrections(device, tmp_path):
    copy = shutil.copy(ROOT / "policies" / "directml.toml", tmp_path / "mine.toml")
    with autoshim.enable(copy, builtin=False, report=False), autoshim.profile() as profile:
        flags = torch.tensor([True]).to(device)
        assert ((flags + flags) & flags).item()
    assert [row.rule for row in profile.report.rows if row.op == "aten::add.Tensor"] == [
        "directml/corrections/integers.py"
    ]


@pytest.mark.directml
def test_explain_gives_the_condition_of_a_formula(device, enable, capsys):
    assert main(["explain", "_linalg_det"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "16" in text and "otherwise cpu" in text
    enable()
    for size, route in ((16, "rewrite"), (17, "cpu")):
        with autoshim.profile() as profile:
            torch.linalg.det(rand(size, size).to(device))
        assert routes(profile)["_linalg_det"] == route


@pytest.mark.parametrize("name", descriptors.ALIASES)
def test_a_backend_has_the_same_names_in_a_policy_and_on_the_command_line(name, backend):
    module = descriptors.ALIASES[name]
    assert reader.parse(f'backend = "{name}"', "policy").backends[0] in (module, "privateuseone", backend.device_type)
    assert name in discovery.device_names()
    if module == backend.name:
        assert discovery.to_present_as_cuda(name) == discovery.load(name).name == module
    else:
        with pytest.raises(autoshim.AutoshimError, match=f"looked for {module}$"):
            discovery.to_present_as_cuda(name)
