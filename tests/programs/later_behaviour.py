"""Calls whose results changed after torch 2.4, or that it lacks. Each `case_<name>(device)` returns tensors."""

import collections.abc
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HALVES = torch.float16, torch.bfloat16


def _rand(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def _attend(device, mask=None, dtype=torch.float32, heads=(2, 2, 2), length=3, **options):
    """The result without autograd, and the result and the gradients with it."""
    sizes = zip(heads, (length, 4, 4))
    inputs = [_rand(2, *size, 4, seed=seed).to(device, dtype).requires_grad_() for seed, size in enumerate(sizes)]
    if mask is not None:
        mask = mask.to(device) if mask.dtype == torch.bool else mask.to(device, dtype).detach().requires_grad_()
    with torch.no_grad():
        plain = F.scaled_dot_product_attention(*inputs, mask, **options)
    result = F.scaled_dot_product_attention(*inputs, mask, **options)
    wanted = [each for each in (*inputs, mask) if each is not None and each.requires_grad]
    return plain, result, *torch.autograd.grad(result, wanted, _rand(*result.shape, seed=9).to(device, dtype))


def _padding():
    """A causal mask for a batch whose first sequence is padded on the left."""
    mask = torch.ones(2, 1, 3, 4, dtype=torch.bool).tril(1)
    mask[0, ..., :2] = False
    return mask


def _bias():
    return _rand(2, 1, 3, 4).masked_fill(~_padding(), -math.inf)


def case_masked_rows(device):
    masks = _padding(), _bias(), _padding()[0, 0], _padding()[:, :, :1]
    return [each for mask in masks for each in _attend(device, mask)]


def case_masked_rows_in_other_dtypes(device):
    dtypes = *HALVES, torch.float64
    return [each for dtype in dtypes for mask in (_padding(), _bias()) for each in _attend(device, mask, dtype)]


def case_rows_masked_by_the_lowest_float(device):
    """They attend to every key alike, until autocast rounds the mask to -inf."""
    mask = torch.zeros(2, 1, 3, 4).masked_fill(~_padding(), torch.finfo(torch.float32).min).to(device)
    query, key = _rand(2, 2, 3, 4).to(device), _rand(2, 2, 4, 4, seed=1).to(device)
    with torch.autocast(device.type, torch.float16):
        rounded = F.scaled_dot_product_attention(query, key, key, mask)
    return F.scaled_dot_product_attention(query, key, key, mask), rounded


def case_float16_scores_past_its_range(device):
    """As in Pythia's last layers, every score is over 100,000. Their differences are small."""
    query, key = (torch.cat([torch.full((2, 2, size, 1), 512), _rand(2, 2, size, 3)], -1) for size in (3, 4))
    value, results = _rand(2, 2, 4, 4, seed=1), []
    for mask in None, _padding().to(device), _bias().to(device, torch.float16):
        inputs = [each.to(device, torch.float16) for each in (query.round(), key.round(), value)]
        results.append(F.scaled_dot_product_attention(*inputs, mask, scale=1))
        results.append(F.scaled_dot_product_attention(*inputs[:2], inputs[2].requires_grad_(), mask, scale=1))
        with torch.autocast(device.type, torch.float16):
            results.append(F.scaled_dot_product_attention(inputs[0].float(), *inputs[1:], mask, scale=1))
    return results


def case_the_switch_for_float16_scores(device):
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        flags = torch.tensor([before, torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()], device=device)
        return flags, *_attend(device, _padding(), torch.float16)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


def case_multihead_attention_on_a_padded_sequence(device):
    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    layer.load_state_dict({name: _rand(*value.shape) for name, value in layer.state_dict().items()})
    x, ignored = _rand(2, 3, 4).to(device), torch.tensor([[True] * 3, [True, False, False]]).to(device)
    return layer.to(device)(x, x, x, key_padding_mask=ignored, need_weights=False)[:1]


def case_grouped_queries(device):
    ways = [
        dict(),
        dict(is_causal=True, scale=0.3),
        dict(length=1),
        dict(mask=_padding()),
        dict(mask=_bias()[:, :, :1]),
        dict(mask=_rand(4, 1, 4)),
        dict(heads=(4, 2, 1)),
        dict(heads=(2, 2, 2)),
        dict(dtype=torch.bfloat16),
    ]
    return [each for way in ways for each in _attend(device, **dict(heads=(4, 2, 2), enable_gqa=True) | way)]


def case_rms_norm(device):
    results = []
    for dtype in (*HALVES, torch.float32):
        for scale, eps in ((600, 1e-6), (1e-3, None)):  # Squares that overflow, and ones that eps would drown.
            x, weight = ((_rand(*shape) * size).to(device, dtype) for shape, size in (((2, 8), scale), ((8,), 1)))
            result = F.rms_norm(x, (8,), weight.requires_grad_(), eps)
            results += result, *torch.autograd.grad(result.sum(), weight), torch.rms_norm(x, (2, 8), eps=eps)
    return *results, nn.RMSNorm(8).to(device)(_rand(2, 8).to(device, torch.float16))


def case_buffers(device):
    module = nn.Module()
    module.kept = nn.Buffer(_rand(2))
    module.left_out = nn.Buffer(_rand(3).to(device, torch.bfloat16), persistent=False)
    module.kept = module.kept + 1
    facts = [
        isinstance(module.left_out, nn.Buffer),
        isinstance(module.kept, nn.Buffer),
        hasattr(nn.parameter, "Buffer"),
    ]
    return *module.to(device).buffers(), *module.state_dict().values(), torch.tensor(facts).to(device)


def case_set_submodule(device):
    model = nn.Sequential(nn.Sequential(nn.Tanh()))
    model.set_submodule("0.0", nn.Sigmoid(), strict=True)
    model.set_submodule("0.1", nn.Softplus())
    return [model(_rand(3).to(device))]


def case_state_dict_hooks(device):
    module = nn.Module()
    module.value = nn.Buffer(_rand(2).to(device))
    module.register_state_dict_post_hook(lambda owner, state, prefix, metadata: state.update(twice=owner.value * 2))
    module.register_load_state_dict_pre_hook(lambda owner, state, *others: state.update(value=state.pop("twice")))
    module.load_state_dict(module.state_dict())
    return [module.value]


def case_clipping(device):
    results = []
    for norm_type, most in ((2, 0.5), (math.inf, 0.1), (1, 100)):
        parameters = [nn.Parameter(torch.zeros(size).to(device)) for size in (2, 3, 1)]
        for parameter in parameters[:2]:
            parameter.grad = _rand(*parameter.shape).to(device)
        gradients = [parameter.grad for parameter in parameters[:2]]
        total = nn.utils.get_total_norm(iter(gradients), norm_type)
        nn.utils.clip_grads_with_norm_(parameters, most, total)
        results += total, *gradients
    return results


def case_selective_checkpointing(device):
    from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

    def contexts():
        return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)

    x = _rand(3, 3).to(device).requires_grad_()
    return torch.autograd.grad(
        checkpoint(lambda x: (x @ x).tanh().sum(), x, use_reentrant=False, context_fn=contexts), x
    )


def case_padding_side(device):
    sequences = [_rand(length, 2).to(device) for length in (1, 3, 2)]
    ways = [(first, side) for first in (False, True) for side in ("left", "right")]
    return [nn.utils.rnn.pad_sequence(sequences, first, 7, padding_side=side) for first, side in ways]


def case_loader_in_any_order(device):
    return [batch.to(device) for batch in torch.utils.data.DataLoader(_rand(4, 2), batch_size=2, in_order=False)]


def case_indexing_under_vmap(device):
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    table, places = _rand(3, 3).to(device), torch.tensor([2, 0]).to(device)
    with TransformGetItemToIndex():
        return [torch.vmap(lambda i: table[i, i] + table[i][0])(places)]


def _scaled(
    x: "Tensor",
    repeats: list[int],
    others: "collections.abc.Sequence[torch.Tensor | None]",
    factor: int | float | bool = 2,
    shift: float | None = None,
    *,
    mode: str = "a, b",
    dtype: torch.dtype = torch.float16,
    place: torch.device = torch.device("cpu"),  # noqa: B008
) -> "tuple[Tensor, list[Tensor]]":
    result = x.repeat(repeats) * factor + (shift or 0) + len(mode) + len(place.type)
    return result.to(dtype), [each + 1 for each in others if each is not None]


def _doubled_in_place(x: Tensor, times: int) -> None:
    x.mul_(times)


def case_custom_op_signatures(device):
    scaled = torch.library.custom_op("later::scaled", _scaled, mutates_args=(), tags=())
    double = torch.library.custom_op("later::double", _doubled_in_place, mutates_args="unknown")
    x = _rand(2).to(device)
    first, (other,) = scaled(x, [2], [None, x])
    second, _ = scaled(x, [1], [], 0.5, 1.0, mode="", dtype=torch.float32, place=torch.device("meta"))
    double(x, 2)
    return first, other, second, x, torch.tensor(x._version > 0).to(device)


def case_vmap_rules(device):
    """The rule adds the batch size, which shows that it ran. In the nested call only one `vmap` batches the input."""

    def doubled(x: Tensor, shift: float) -> tuple[Tensor, Tensor]:
        return x * 2 + shift, x.new_ones(2)

    op = torch.library.custom_op("later::vmapped", doubled, mutates_args=())

    @torch.library.register_vmap("later::vmapped")
    def _(info, in_dims, x, shift):
        return op(x, shift + info.batch_size), (in_dims[0], None)

    x = _rand(3, 4).to(device)
    nested = torch.vmap(lambda row: torch.vmap(lambda other: op(row, 1)[0] + op(other, 0)[0])(x[:2]))(x)
    return *torch.vmap(op, in_dims=(1, None))(x, 0.5), nested


def case_optimizer_of_named_parameters(device):
    model = nn.ParameterDict({name: _rand(2).to(device) for name in "abc"})
    first, *others = model.named_parameters()
    optimizer = torch.optim.SGD([{"params": iter(others)}, {"params": [first], "lr": 2}], lr=0.5)
    sum(each.square().sum() for each in model.values()).backward()
    optimizer.step()
    names = [group["param_names"] for group in optimizer.state_dict()["param_groups"]]
    return *model.values(), torch.tensor(names == [["b", "c"], ["a"]]).to(device)


def case_compiler_stance(device):
    with torch.compiler.set_stance("force_eager"):
        return [torch.compiler.set_stance("default")(torch.neg)(_rand(2).to(device))]


CASES = [name for name in list(globals()) if name.startswith("case_")]

if __name__ == "__main__":
    import sys

    results = {name: [each.detach() for each in globals()[name](torch.device("cpu"))] for name in CASES}
    torch.save(results, sys.argv[1])
