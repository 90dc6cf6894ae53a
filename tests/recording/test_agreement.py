"""A replay gives what its plan gives: the same bits, the same aliasing, and the same rows in the report.

`AUTOSHIM_TEST_SCALE=20` runs that many times the programs and samples.
"""

import contextlib
import itertools
import os
import random
import re
import warnings

import pytest
import torch
from harm.programs import Run, write
from support import rand
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves, tree_map_only

import autoshim
from autoshim import compiler
from autoshim._torch import opinfo
from autoshim.recording import replayer

SCALE = int(os.environ.get("AUTOSHIM_TEST_SCALE", "1"))
OFF = '[[patch]]\nname = "replay"\nenabled = false\n'
# Their results are uninitialised or random.
UNDEFINED = re.compile(
    r"empty|rand|dropout|normal\b|nomial|bernoulli|uniform|rrelu|resize|fractional|attention|cauchy|geom|^expon"
)


@pytest.fixture
def replays(monkeypatch):
    """Records at a plan's first call that can be, and counts the calls that replays serve."""
    served, call = [], replayer.Replay.__call__

    def counting(self, *args):
        result = call(self, *args)
        served.append(result is not replayer.DECLINED)
        return result

    monkeypatch.setattr(replayer, "RECORDED_CALL", 1)
    monkeypatch.setattr(replayer.Replay, "__call__", counting)
    return served


def outcome(function):
    """The values or the error, and what the report says of the third run. The first two make and record the plans."""
    for _ in range(3):
        with autoshim.profile() as profile, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                tensors = [each for each in tree_leaves(function()) if isinstance(each, torch.Tensor)]
                found = [(each.dtype, each.shape, repr(each.detach().cpu().to_dense().tolist())) for each in tensors]
            except Exception as error:
                found = type(error)
    return found, sorted((row.op, row.route, row.calls) for row in profile.report.rows)


def disagreements(enable, functions):
    enable(OFF)
    wanted = {name: outcome(function) for name, function in functions.items()}
    enable()
    found = {name: outcome(function) for name, function in functions.items()}
    return {name: (found[name], wanted[name]) for name in functions if found[name] != wanted[name]}


def test_random_programs(enable, device, replays):
    def running(program):
        def function():
            run = Run(device)
            for line in program.lines:
                run.execute(line)
            before = [each.detach().cpu().clone() for each in (run.tensors | run.gradients).values()]
            for line in program.alias_checks():
                run.execute(line)
            return before, run.tensors

        return function

    programs = [write(random.Random(f"0/{number}")) for number in range(60 * SCALE)]
    functions = {"\n".join(map(str, each.lines)): running(each) for each in programs}
    assert disagreements(enable, functions) == {}
    assert sum(replays) > 10 * SCALE


@pytest.mark.directml
def test_a_number_or_an_inference_tensor_as_operand_takes_the_same_route(enable, device, replays):
    def sum_of_an_inference_tensor():
        with torch.inference_mode():
            x = rand(3).half().to(device)
        return x.sum(0), x.remainder(2)

    functions = {
        "remainder": lambda: rand(3).to(device).remainder(0.5),
        "in place": lambda: rand(3).to(device).remainder_(2),
        "sum": sum_of_an_inference_tensor,
    }
    assert disagreements(enable, functions) == {}
    assert any(replays)


@pytest.mark.directml  # Few of them are rerouted on the other backends.
def test_pytorchs_samples(enable, device, replays):
    """A recording is made on one set of values and replayed on another."""

    def running(function, samples):
        turns = itertools.cycle([samples[0], samples[0], samples[1]])

        def move(tensor):
            return tensor.to(device, copy=True)

        def call():
            args, kwargs = tree_map_only(torch.Tensor, move, next(turns))
            return function(*args, **kwargs)

        return call

    functions = {}
    names = [name for name in opinfo.names() if not UNDEFINED.search(name)]
    for name in random.Random(0).sample(names, min(40 * SCALE, len(names))):
        entry = opinfo.Entry(name)
        pairs = zip(*(itertools.islice(entry.samples(torch.float32, False, seed), 8) for seed in (0, 1)), strict=False)
        with contextlib.suppress(IndexError):
            small = [pair for pair in pairs if sum(getattr(x, "nbytes", 0) for x in tree_leaves(pair)) < 10_000]
            functions[name] = running(entry.function(), small[-1])
    assert disagreements(enable, functions) == {}
    assert sum(replays) > 5 * SCALE


@pytest.mark.directml
def test_a_growing_cache_is_replayed_from_each_tokens_third_layer_with_no_new_buffers(
    enable, device, replays, monkeypatch
):
    monkeypatch.setattr(replayer, "RECORDED_CALL", 4)
    enable()
    query, counts = rand(1, 2, 1, 4), []
    for length in range(34, 44):
        replays.clear()
        for layer in range(12):
            inputs = query, rand(1, 2, length, 4, seed=layer), rand(1, 2, length, 4)
            got = scaled_dot_product_attention(*(each.to(device) for each in inputs))
            torch.testing.assert_close(got.cpu(), scaled_dot_product_attention(*inputs))
        counts.append((sum(replays), len(compiler.current[0].installation.replayer._small_pool._buffers)))
    assert counts[1:] == [(10, counts[0][1])] * 9
