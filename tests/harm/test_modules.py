"""PyTorch's samples of its modules give the CPU's results, in each of the ways that programs run a module.

Each way takes a seeded sample of every module's inputs. `make harm` runs more, through `AUTOSHIM_TEST_SAMPLES`.
"""

import copy
import functools
import os
import random
import warnings

import pytest
import torch
from support import rand
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("shimmed")

SEED = int(os.environ.get("AUTOSHIM_TEST_SEED", 0))
#: The number of modules' samples that each way runs.
SAMPLES = int(os.environ.get("AUTOSHIM_TEST_SAMPLES", 40))


@functools.cache
def samples():
    """For each class of module, its instances with the arguments of a call."""
    from torch.testing._internal.common_modules import module_db

    torch.manual_seed(SEED)
    found = {}
    for info in module_db:
        for training in (True, False)[: 1 + info.train_and_eval_differ] if torch.float32 in info.dtypes else ():
            options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": training}
            for each in info.module_inputs_func(info, **options):
                if (call := each.forward_input) is not None:
                    module = info.module_cls(*each.constructor_input.args, **each.constructor_input.kwargs)
                    found.setdefault(info.name, []).append((module.train(training), call.args, call.kwargs))
    return found


def chosen(seed):
    """Samples in a seeded order that takes one of each class before a second of any."""
    generator = random.Random(seed)
    turns = [
        (turn + generator.random(), name, sample)
        for name, each in samples().items()
        for turn, sample in enumerate(generator.sample(each, len(each)))
    ]
    return [(name, sample) for _, name, sample in sorted(turns, key=lambda entry: entry[0])[:SAMPLES]]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients(outputs, module, arguments, **options):
    """Those of the parameters and inputs, under an uneven cotangent."""
    leaves = [each for each in (*module.parameters(), *tensors(arguments)) if each.requires_grad]
    outputs = [each for each in tensors(outputs) if each.requires_grad]
    cotangents = [rand(*each.shape, dtype=each.dtype).to(each.device) for each in outputs]
    found = torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True, **options) if outputs else []
    return [torch.zeros_like(leaf) if each is None else each for each, leaf in zip(found, leaves, strict=False)] or [
        torch.zeros_like(leaf) for leaf in leaves
    ]


def plain(module, args, kwargs):
    outputs = module(*args, **kwargs)
    return outputs, gradients(outputs, module, (args, kwargs))


def checkpointed(module, args, kwargs):
    outputs = checkpoint(functools.partial(module, **kwargs), *args, use_reentrant=False)
    return outputs, gradients(outputs, module, (args, kwargs))


def saved_on_cpu(module, args, kwargs):
    with torch.autograd.graph.save_on_cpu():
        return plain(module, args, kwargs)


def twice_differentiated(module, args, kwargs):
    first = gradients(module(*args, **kwargs), module, (args, kwargs), create_graph=True)
    return first, gradients(first, module, (args, kwargs))


def in_inference_mode(module, args, kwargs):
    with torch.inference_mode():
        return module(*args, **kwargs)


def traced(module, args, kwargs):
    """The trace is run on other values than it was made from, which shows any that it has frozen."""
    module(*args, **kwargs)  # A lazy module makes its parameters.
    script = torch.jit.trace(module, args, check_trace=False)
    return script(*tree_map_only(torch.Tensor, lambda x: x * 0.9 if x.is_floating_point() else x, args))


def outcome(way, sample, place):
    def moved(tensor):
        return tensor.detach().clone().to(place).requires_grad_(tensor.requires_grad)

    module, *arguments = sample
    torch.manual_seed(0)
    module = copy.deepcopy(module)
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        module(*arguments[0], **arguments[1])  # So that both devices have the same weights.
    for part in module.modules():  # A device draws other random numbers than the CPU.
        if isinstance(part, torch.nn.Dropout | torch.nn.RReLU):
            part.eval()
        if isinstance(getattr(part, "dropout", None), float):
            part.dropout = 0.0
    results = way(module.to(place), *tree_map_only(torch.Tensor, moved, arguments))
    return [each.detach().cpu() for each in tensors([results, list(module.buffers())])]


@pytest.mark.parametrize("way", [plain, checkpointed, saved_on_cpu, twice_differentiated, in_inference_mode, traced])
def test_a_module_gives_the_cpus_results(way, device):
    failures, compared = [], 0
    warnings.simplefilter("ignore")
    for name, sample in (picked := chosen(f"{SEED} {way.__name__}")):
        try:
            want = outcome(way, sample, "cpu")
        except Exception:  # PyTorch has no second derivative of this module, say, or cannot trace its arguments.
            continue
        compared += 1
        try:
            for got, wanted in zip(outcome(way, sample, device), want, strict=True):
                size = wanted.double().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
                torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4 * max(size, 1), equal_nan=True)
        except Exception as error:
            shapes = [tuple(each.shape) for each in tensors(sample[1:])]
            failures.append(f"{name}({sample[0].extra_repr()}) of {shapes}: {' '.join(repr(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert compared > len(picked) * 0.7
