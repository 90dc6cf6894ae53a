"""Steps on pytorch_dlprim, bare and shimmed, beside CUDA and the CPU: `python -m benchmarks.opencl [NAME ...]`.

It takes the backend as it is installed, and needs transformers, torchvision and diffusers. Weights are random and
float32. Each model's first results are compared with the CPU's, and then bare and shimmed take turns.
"""

from __future__ import annotations

import contextlib
import copy
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

import autoshim
from autoshim.backends import discovery
from benchmarks.table import print_table

Step = Callable[[], Tensor]
#: A model, and what makes a step for a copy of it on a device.
Work = tuple[nn.Module, Callable[[nn.Module, torch.device], Step]]

HAS_CUDA = torch.cuda.is_available()
ROUNDS = 3
SECONDS_PER_TURN = 0.7


def training(model: nn.Module, loss: Callable[..., Tensor], *inputs: Tensor) -> Work:
    """The first step gives the gradients."""

    def on(model: nn.Module, device: torch.device) -> Step:
        optimizer, batch = torch.optim.Adam(model.parameters(), 1e-4), [each.to(device) for each in inputs]

        def step() -> Tensor:
            is_first = not optimizer.state
            optimizer.zero_grad()
            (value := loss(model, *batch)).backward()
            optimizer.step()
            return torch.cat([p.grad.cpu().flatten() for p in model.parameters()]) if is_first else value.detach().cpu()

        return step

    return model.train(), on


def inference(model: nn.Module, output: Callable[..., Tensor], *inputs: Tensor) -> Work:
    def on(model: nn.Module, device: torch.device) -> Step:
        batch = [each.to(device) for each in inputs]
        return torch.no_grad()(lambda: output(model, *batch).cpu())

    return model.eval(), on


def classifier(name: str, images: int, **options: float) -> Work:
    from torchvision.models import get_model

    batch = torch.randn(images, 3, 224, 224), torch.randint(1000, (images,))
    return training(get_model(name, **options), lambda model, x, y: functional.cross_entropy(model(x), y), *batch)


def bert() -> Work:
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0))
    batch = torch.randint(30000, (16, 128)), torch.randint(2, (16,))
    return training(model, lambda model, x, y: functional.cross_entropy(model(x).logits, y), *batch)


def gpt2() -> Work:
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model: nn.Module, ids: Tensor, following: Tensor) -> Tensor:
        return functional.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), following.flatten())

    # Untied, since the bare backend unties them when the model moves.
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, tie_word_embeddings=False)
    return training(GPT2LMHeadModel(config), loss, *torch.randint(50000, (2, 8, 256)))


def vit() -> Work:
    from transformers import ViTConfig, ViTModel

    return inference(ViTModel(ViTConfig()), lambda model, x: model(x).last_hidden_state, torch.randn(8, 3, 224, 224))


def unet() -> Work:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(block_out_channels=(128, 256, 512, 512), cross_attention_dim=768)
    batch = torch.randn(2, 4, 32, 32), torch.full((2,), 500.0), torch.randn(2, 77, 768)
    return inference(model, lambda model, *inputs: model(*inputs).sample, *batch)


WORK: dict[str, Callable[[], Work]] = {
    "resnet-18": lambda: classifier("resnet18", 32),
    "convnext-t": lambda: classifier("convnext_tiny", 16, stochastic_depth_prob=0.0),
    "bert": bert,
    "gpt-2": gpt2,
    "vit": vit,
    "unet": unet,
}


@contextlib.contextmanager
def bare() -> Iterator[None]:
    """With the least that lets these programs run at all."""
    cat = torch.cat

    def simpler_cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
        tensors = [each for each in tensors if each.numel()]
        return cat(tensors, dim % tensors[0].dim())

    def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows = x.reshape(len(x), groups, -1)
        normal = functional.layer_norm(rows, rows.shape[2:], eps=eps).view(x.shape)
        return normal * weight.view(-1, 1, 1) + bias.view(-1, 1, 1)

    with (
        mock.patch.object(torch, "cat", simpler_cat),
        mock.patch.object(functional, "group_norm", group_norm),
        mock.patch.object(torch.ocl, "is_available", lambda: False, create=True),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # Of each op that falls back to the CPU.
        yield


def seconds(step: Step) -> float:
    step()  # It compiles kernels, and `enable()` starts with no plans.
    times: list[float] = []
    while sum(times) < SECONDS_PER_TURN:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def heading() -> str:
    """What the figures were measured on."""
    backend = discovery.load("ocl")
    return f"{backend.adapters()[0]}, torch {torch.__version__}, {torch.get_num_threads()} CPU threads"


def unless_it_raises(measure: Callable[[], float]) -> float:
    """NaN for a program that a baseline cannot run."""
    try:
        return measure()
    except RuntimeError as error:
        print(f"A baseline raises: {str(error).splitlines()[0]}", file=sys.stderr)
        return math.nan


def measure(name: str, device: torch.device) -> list[str]:
    torch.manual_seed(0)
    with bare():  # Once the backend is imported, libraries ask whether it is available.
        model, on = WORK[name]()
    ways = {"bare": bare, "shimmed": lambda: autoshim.enable(report=False)}
    steps, results = {}, {}
    for way, context in ways.items():
        with context():
            steps[way] = on(copy.deepcopy(model).to(device), device)
            results[way] = steps[way]()
    with bare():
        cuda = torch.device("cuda")
        on_cuda = unless_it_raises(lambda: seconds(on(copy.deepcopy(model).to(cuda), cuda))) if HAS_CUDA else math.nan
        on_the_cpu = on(model, torch.device("cpu"))
        want, cpu = on_the_cpu().double(), seconds(on_the_cpu)
    errors = [f"{(results[way] - want).norm() / want.norm():.0e}" for way in ways]

    times: dict[str, list[float]] = {way: [] for way in ways}
    for way in [*ways] * ROUNDS:
        with ways[way]():
            times[way].append(seconds(steps[way]))
    row = cpu, on_cuda, *map(statistics.median, times.values())
    return [name, *(f"{each * 1e3:,.0f}" for each in row), f"{row[3] / row[2]:.2f}", *errors]


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - WORK.keys():
        sys.exit(f"There is no work called {unknown.pop()}. Choose from: {', '.join(WORK)}.")
    device = discovery.load("ocl").device()
    print(heading())
    header = ["Step, ms", "CPU", "CUDA", "Bare", "Shimmed", "Of bare's time", "Error, bare", "Error, shimmed"]
    print_table(header, (measure(name, device) for name in sys.argv[1:] or WORK))
