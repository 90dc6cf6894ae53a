"""Compiled ops, modules and models give the right results when replayed. It takes minutes: `make compile-sweep`."""

import collections
import copy
import warnings

import pytest
import torch
import zoo
from compiler import compiled_ops
from harm import test_modules
from torch import nn
from torch.utils._pytree import tree_map_only

from autoshim._torch import opinfo
from autoshim.diagnosis.isolation.worker import Crashed, Worker
from autoshim.recording import replayer

INFERENCE = """
    hf_gpt2_generate hf_llama_generate hf_llama_bf16 hf_whisper_generate diffusers_unet_sampling diffusers_freeu
    diffusers_vae nn_transformer_encoder
""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def replays(enable, monkeypatch):
    """Enables the shim, and lists the replays of graphs."""
    enable()
    torch.compiler.reset()
    ran, call = [], replayer.Replay.__call__
    monkeypatch.setattr(replayer, "RECORDED_CALL", 10**9)  # No single op's plan.
    monkeypatch.setattr(replayer.Replay, "__call__", lambda self, *args: (ran.append(self), call(self, *args))[1])
    return ran


def test_pytorchs_ops(backend):
    counts, failures = collections.Counter(), []
    with Worker(compiled_ops.set_up, seconds=120) as worker:
        for name in opinfo.names():
            for form in compiled_ops.FORMS:
                try:
                    outcome, details = worker.call(compiled_ops.outcome, name, form)
                except Crashed as crash:
                    outcome, details = "aborted", crash
                counts[outcome] += 1
                if outcome in ("aborted", "wrong"):
                    failures.append(f"{name}, {form}, {outcome}: {details}")
                if details:
                    print(name, form, outcome, details, flush=True)
    print(dict(counts))
    assert not failures, "\n".join(failures)
    assert counts["compiled"] > 600


def test_pytorchs_modules(device, replays):
    def third_call(module, args, kwargs):
        """The first two have other values, which shows any that a recording has frozen."""
        torch.compiler.reset()
        is_on_the_cpu = all(each.is_cpu for each in test_modules.tensors((args, [*module.parameters()])))
        function = module if is_on_the_cpu else torch.compile(module)
        with torch.no_grad():
            for scale in (0.8, 0.9, 1.0):
                inputs = tree_map_only(torch.Tensor, lambda x: x * scale if x.is_floating_point() else x, args)  # noqa: B023
                result = function(*inputs, **kwargs)
        return result

    failures, unreplayed, picked = [], [], test_modules.chosen("compiled")
    for name, sample in picked:
        replays.clear()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                want = test_modules.outcome(third_call, sample, "cpu")
            except (RuntimeError, ValueError):  # The scaled values are not valid for it.
                continue
            try:
                got = test_modules.outcome(third_call, sample, device)
                torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4, equal_nan=True)
            except Exception as error:
                failures.append(f"{name}: {' '.join(repr(error).split())[:300]}")
        unreplayed += [name] * (not replays)
    print(f"{len(picked)} samples, {len(failures)} wrong. Not replayed: {unreplayed}")
    assert not failures, "\n".join(failures)
    assert len(unreplayed) < len(picked) / 3


@pytest.mark.parametrize("name", INFERENCE)
def test_the_zoos_inference(name, device, replays, monkeypatch):
    if name.startswith("diffusers"):
        pytest.importorskip("diffusers")
    work, move, first = getattr(zoo, f"work_{name}"), nn.Module.to, []
    want = work(torch.device("cpu"))

    def move_and_compile(model, *args, **kwargs):
        """Each run builds the same model again. It gets the first, since Dynamo would trace a new one afresh."""
        if args != (device,):
            return move(model, *args, **kwargs)
        if not first:
            first.append(move(model, device))
            for part in [model.encoder, model.decoder] if hasattr(model, "decode") else [model]:
                part.forward = torch.compile(part.forward)
        return first[0]

    monkeypatch.setattr(nn.Module, "to", move_and_compile)
    for _ in range(3):
        assert zoo.mismatch(f"work_{name}", work(device), want) is None
    assert replays


def test_a_pretrained_model_writes_the_cpus_text_with_a_static_cache(device, replays):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, reference = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).float()

    def text(model):
        prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=8, cache_implementation="static")[0])

    model = copy.deepcopy(reference).to(device)
    model.forward = torch.compile(model.forward)
    assert text(model) == text(reference)
    assert replays
