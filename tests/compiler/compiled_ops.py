"""One sample of an op from PyTorch's catalogue, with and without `torch.compile`. `sweeps.py` runs it in a worker."""

import importlib
import itertools
import os
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import autoshim
from autoshim import compiler
from autoshim._torch import opinfo
from autoshim.backends import discovery

FUNCTIONAL, ON_AN_INPUT, ON_A_TEMPORARY = FORMS = "functional", "in place", "in place on a temporary"
#: Their results are uninitialized.
EMPTY = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def the_device():
    return discovery.load(os.environ.get("AUTOSHIM_TEST_DEVICE", "")).device()


def set_up():
    device = the_device()
    autoshim.enable(devices=[device.type], report=False)
    # Dynamo cannot trace the catalogue's seeding of random ops. `run` seeds each call.
    catalogue = importlib.import_module("torch.testing._internal.common_methods_invocations")
    catalogue.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    torch.ones(4).to(device)[1:]  # DirectML hooks its views from the first slice on.


def largest_sample(entry):
    def size(sample):
        count = sum(each.numel() for each in tree_leaves(sample) if isinstance(each, torch.Tensor))
        return count if count < 2000 else 1

    return max(itertools.islice(entry.samples(torch.float32, False, 0), 8), key=size, default=None)


def run(function, sample, scale):
    """The results and the arguments after a call. `scale` changes the values, to show any that a recording froze."""
    device = the_device()

    def moved(each):
        if isinstance(each, torch.Tensor):
            return (each * scale if each.is_floating_point() else each.clone()).to(device)
        return device if isinstance(each, str) and each == "cpu" else each

    args, kwargs = tree_map(moved, sample)
    torch.manual_seed(0)
    everything = tree_leaves((function(*args, **kwargs), args))
    kept = [each for each in everything if isinstance(each, torch.Tensor | int | float)]
    return tree_map_only(torch.Tensor, lambda x: (x.is_cpu, x.cpu().to_dense()), kept)


def outcome(name, form):
    """One of "absent", "invalid", "uncompiled", "compiled" and "wrong", with any details."""

    def call(first, *args, **kwargs):
        return function(first.clone() if form == ON_A_TEMPORARY else first, *args, **kwargs)

    entry = opinfo.Entry(name)
    function, sample = entry.traceable(in_place=form != FUNCTIONAL), largest_sample(entry)
    if function is None or sample is None:
        return "absent", ""
    torch.compiler.reset()
    compiling = compiler.current[0]
    compiling.said.clear()
    compiled, before = torch.compile(call), compiling.graphs_run
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for scale in (1.0, 0.9, 0.8, 0.7):
            try:
                want = run(call, sample, scale)
            except Exception as error:
                return "invalid", repr(error)[:150]
            try:
                got = run(compiled, sample, scale)
                if name not in EMPTY:
                    torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-4, atol=1e-5)
            except Exception as error:
                return "wrong", f"at scale {scale}: {' '.join(repr(error).split())[:400]}"
    said = [str(each.message) for each in caught if "tracing failed" in str(each.message)]
    return "compiled" if compiling.graphs_run > before else "uncompiled", "".join(said)
