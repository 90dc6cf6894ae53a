"""PyTorch's OpInfo samples on CPU tensors, with the backend loaded: the shim must not change one bit of any result.

    cpu_sweep.py                            # every sample of every op, in every dtype
    cpu_sweep.py --samples 1 --share 0.2    # a seeded part of that

Each call is made before the shim was ever on, with it on, and again after the device has seen a slice and
`inference_mode`, which add hooks. It prints each op that differs, and exits with 1 if there is any.
"""

import argparse
import collections
import contextlib
import fnmatch
import itertools
import os
import random
import sys
import warnings
import zlib

import numpy
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import autoshim
from autoshim.backends import discovery

DTYPES = "float32 float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool complex64 complex128".split()  # noqa: SIM905
#: Long enough for a 16-bit sum to go wrong, and for the CPU's vector loops to leave a remainder.
LARGE = (64, 33)
#: These return or read memory that nobody has written, so two calls differ anyway.
UNDEFINED = ["*empty*", "resize_*", "linalg.lstsq*", "as_strided.partial_views"]


def _digest(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    traits = f"{value.dtype} {list(value.shape)} {value.device}"
    if value.layout != torch.strided:
        with torch.inference_mode():
            return f"{value.layout} {_digest(value.to_dense())}"
    data = value.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    bits = data.as_strided([data.numel()], [1]).view(torch.uint8).numpy()
    return f"{traits} stride {value.stride()} grad {value.requires_grad} bits {zlib.crc32(bits):x}"


def _copy(tensor):
    if tensor.layout != torch.strided or 0 in tensor.stride():
        return tensor.clone()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _functional(info, args, kwargs):
    return info.op(*args, **kwargs)


def _in_place(info, args, kwargs):
    return info.inplace_variant(*args, **kwargs)


def _with_out(info, args, kwargs, make=torch.zeros_like):
    out = tree_map_only(torch.Tensor, make, info.op(*args, **kwargs))
    return info.op(*args, **kwargs, out=tuple(out) if isinstance(out, tuple) else out), out


def _with_empty_out(info, args, kwargs):
    return _with_out(info, args, kwargs, lambda result: result.new_zeros(0))


def _under_inference_mode(info, args, kwargs):
    with torch.inference_mode():
        args = tree_map_only(torch.Tensor, _copy, args)
        inside = info.op(*args, **kwargs)
    return inside, info.op(*args, **kwargs)


def _backward(results, leaves):
    results = [t for t in tree_leaves(results) if isinstance(t, torch.Tensor) and t.requires_grad]
    return torch.autograd.grad(results, leaves, [torch.rand_like(t) for t in results], allow_unused=True)


def _gradient(info, args, kwargs):
    leaves = [t.requires_grad_() for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.is_floating_point()]
    return _backward(info.op(*args, **kwargs), leaves)


def _gradient_through_a_view(info, args, kwargs):
    """Autograd has two ways to follow a write to a view, and they differ after `t_()` and the like."""
    leaf = torch.stack([args[0], args[0]]).requires_grad_()
    base = leaf.clone()
    view = info.inplace_variant(base[1], *args[1:], **kwargs)
    view.mul_(torch.rand(view.shape))
    return _backward(base, [leaf])


def _forms(info, dtype):
    differentiable = info.supports_autograd and dtype.is_floating_point
    yield from [_functional, _under_inference_mode]
    yield from [_in_place] * bool(info.inplace_variant)
    yield from [_with_out, _with_empty_out] * info.supports_out
    yield from [_gradient] * differentiable
    yield from [_gradient_through_a_view] * bool(differentiable and info.inplace_variant)


def _seed(seed):
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def _arguments(info, sample):
    return (sample.input, *sample.args), {**sample.kwargs, **({"device": "cpu"} if info.is_factory_function else {})}


def _enlarged(args, kwargs):
    """The call with larger tensors, if its tensors are all alike, so that it is likely to stay valid."""
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    if len({(t.shape, t.dtype, t.layout) for t in tensors}) != 1:
        return None
    return tree_map_only(torch.Tensor, lambda t: (torch.rand(LARGE) * 4).to(t.dtype), (args, kwargs))


def _samples(info, dtype, limit, seed):
    """Up to `limit` of the op's calls, and up to three large ones. A dtype that it lacks gets one call, to raise."""
    _seed(seed)
    calls = []
    with contextlib.suppress(Exception):  # Many a generator cannot make a dtype that its op lacks.
        for sample in itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), limit and limit * 4):
            calls.append(_arguments(info, sample))
    if dtype not in info.supported_dtypes("cpu"):
        return calls[:1]
    large = list(itertools.islice(filter(None, (_enlarged(*call) for call in calls)), min(limit or 3, 3)))
    return (random.Random(seed).sample(calls, min(limit, len(calls))) if limit else calls) + large


def _outcome(form, info, args, kwargs):
    """What the call returns or raises, and what becomes of its arguments."""
    torch.default_generator.manual_seed(0)
    try:
        args, kwargs = tree_map_only(torch.Tensor, _copy, (args, kwargs))
        result = form(info, args, kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0].partition(" This could be")[
            0
        ]  # Then a list of kernels.
    written = args[:1] if form is _in_place else ()
    return "; ".join(map(_digest, tree_leaves((result, written))))


def calls(options):
    """Each call's name, with a function that makes it."""
    for info in op_db:
        name = ".".join(filter(None, (info.name, info.variant_test_name)))
        wanted, undefined = (any(fnmatch.fnmatch(name, glob) for glob in globs) for globs in (options.ops, UNDEFINED))
        if undefined or not wanted or not info.supported_dtypes("cpu"):
            continue
        for dtype in (getattr(torch, dtype) for dtype in DTYPES):
            if random.Random(f"{options.seed} {name} {dtype}").random() < options.share:
                for number, call in enumerate(_samples(info, dtype, options.samples, options.seed)):
                    for form in _forms(info, dtype):
                        yield (name, f"{dtype} {form.__name__.strip('_')}, sample {number}"), (form, info, *call)
        _seed(options.seed)
        for number, error in enumerate(info.error_inputs("cpu") if info.error_inputs_func else ()):
            yield (name, f"error sample {number}"), (_functional, info, *_arguments(info, error.sample_input))


def _use(device):
    x = torch.ones(4, 4).to(device)
    x[1:, 1:].mul_(2)
    with torch.inference_mode():
        (x * 2)[1].cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ops", nargs="+", default=["*"], help="names or globs")
    parser.add_argument("--samples", type=int, help="for each op and dtype; by default all")
    parser.add_argument("--share", type=float, default=1, help="of the pairs of op and dtype")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    device = discovery.load(os.environ.get("AUTOSHIM_TEST_DEVICE")).device()
    made = dict(calls(options))
    wanted = {key: _outcome(*call) for key, call in made.items()}
    differences = collections.defaultdict(dict)

    def compare(state):
        for (name, label), call in made.items():
            if (got := _outcome(*call)) != (want := wanted[name, label]):
                differences[name].setdefault(label, f"{label}, {state}:\n    got  {got[:200]}\n    want {want[:200]}")

    autoshim.enable(devices=[device.type], report=False)
    compare("with the shim on")
    _use(device)
    compare("after a device slice and inference_mode")
    for name, found in differences.items():
        print(f"{name} differs in {len(found)} calls, such as {next(iter(found.values()))}")
    errors = sum("Error: " in outcome for outcome in wanted.values())
    print(f"Of {len(made)} calls, {errors} of which raise, {sum(map(len, differences.values()))} differ.")
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
