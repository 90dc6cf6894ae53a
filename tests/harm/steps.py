"""The steps that random programs are made of, as templates of Python source.

| Field | Stands for |
| --- | --- |
| `a` | any tensor; `m` has rank 2 and `v` rank 1 or more |
| `c` | a tensor that tends to broadcast with `a`, often `a` itself or an alias; `b` may also be 0-dim on the CPU |
| `e`, `f` | a device tensor with `a`'s shape and dtype; `w` has its last axis twice, for products |
| `x` | a tensor like `b`, or a Python scalar |
| `s`, `r` | a Python scalar; `n` a small factor and `p` a real one |
| `mask`, `i`, `I` | a mask for `a`; distinct indices along `d`, as a vector and in `a`'s shape |
| `d`, `keep`, `dtype` | an axis of `a`, `keepdim`, and a dtype |
"""

from typing import NamedTuple


class Kind(NamedTuple):
    """What a comparison with the CPU may fairly ask of an op."""

    weight: int
    templates: str
    #: How its result relates to its operands: it "moves" values, "computes" exactly on short numbers, or "rounds".
    result: str = "moves"
    #: Whether a rounding error in an operand stays small. If not, the op only gets exact operands.
    stable: bool = False
    #: Whether IEEE 754 says where inf turns into NaN. In `lerp` or `softmax`, that depends on how it is written.
    has_one_formula: bool = False
    #: Whether each element depends on the same element of the operands alone, so that it may overwrite one.
    elementwise: bool = False
    #: Whether the result depends on the sign of a zero, which no backend promises.
    sees_zero_sign: bool = False
    #: Whether the gradient goes to one of several equal elements, and PyTorch does not say which.
    breaks_ties: bool = False
    #: Whether it copies or not by its operand's strides, which a backend is free to choose for a result.
    sees_strides: bool = False
    #: Whether autocast treats it alike on the CPU and on a GPU.
    autocasts: bool = False

    def choices(self):
        return [template.strip() for line in self.templates.strip().splitlines() for template in line.split("; ")]


# A template that starts with `{a}.name(` also runs as `{a}.name_(` and as `torch.name({a}, ..., out=)`, if they exist.
KINDS = {
    "view": Kind(
        16,
        """
        {v}[0]; {v}[-1]; {v}[1]; {v}[1:]; {v}[::2]; {v}[..., 1:]; {v}[..., :2]; {v}[..., 0]; {v}[:0]; {m}[1:, 1:]
        {a}[None]; {a}[...]; {a}.detach(); {a}.squeeze(); {a}.squeeze({d}); {a}.unsqueeze(0); {a}.unsqueeze(-1)
        {a}.t(); {m}.t(); {a}.transpose(0, -1); {m}.permute(1, 0); {m}.mT; {v}.movedim(0, -1); {m}.diagonal()
        {v}.narrow({d}, 1, 1); {v}.select({d}, 1); {v}.unbind({d})[-1]; {v}.chunk(2, {d})[-1]; {v}.split(1, {d})[0]
        {a}.expand(2, 3); {a}.expand_as({e}); {v}.unfold({d}, 2, 1); {v}.unflatten({d}, (1, -1)); {a}.view_as({a})
        {m}.t_(); {a}.transpose_(0, -1); {a}.unsqueeze_(0); {a}.squeeze_()
        """,
        stable=True,
        autocasts=True,
    ),
    "reshape": Kind(
        4,
        """
        {a}.view(-1); {a}.reshape(-1); {a}.reshape(3, -1); {a}.flatten(); {a}.contiguous(); {a}.view(1, -1)
        {v}.as_strided((2,), (1,))
        """,
        stable=True,
        sees_strides=True,
    ),
    "layout": Kind(
        8,
        """
        {a}.clone(); {a}.cpu().clone().to(device); {a}.flip({d}); {v}.roll(1, {d}); {m}.repeat(2, 1); {m}.tril()
        {m}.triu(1); torch.cat([{v}, {e}], {d}); torch.stack([{a}, {e}]); F.pad({v}, (1, 0), value={n})
        {v}.index_select({d}, {i}); {v}.gather({d}, {I}); {v}.scatter({d}, {I}, {e}); {v}.index_fill({d}, {i}, {s})
        {a}[{mask}]; {v}[..., [1, 0]]; {v}.repeat_interleave(2, {d}); {v}.index_copy({d}, {i}, {e})
        torch.zeros_like({a}); torch.full_like({a}, {s}); {a}.new_ones(3); {a}.masked_scatter({mask}, {e})
        """,
        stable=True,
    ),
    "write": Kind(
        12,
        """
        {a}.copy_({b}); {a}.copy_({e}); {a}.copy_({e}.cpu()); {a}.fill_({s}); {a}.zero_(); {a}[...] = {x}
        {v}[0] = {s}; {v}[..., -1] = {s}; {a}[{mask}] = {s}; {a}.masked_fill({mask}, {s}); {a}.neg(); {a}.abs()
        torch.where({mask}, {a}, {x}); torch.where({mask}, {a}, {b})
        """,
        stable=True,
        elementwise=True,
    ),
    "cast": Kind(5, "{a}.to({dtype}); {a}.type_as({c}); {a}.float()"),
    "arithmetic": Kind(
        18,
        """
        {a}.add({x}); {a}.sub({x}); {a}.mul({x}); {a}.add({b}, alpha={n}); {a}.sub({b}, alpha={n}); {a} * {a}
        {x} + {a}; {x} - {a}; {x} * {a}; {a} += {x}; {a} -= {x}; {a} *= {x}
        """,
        "computes",
        stable=True,
        has_one_formula=True,
        elementwise=True,
        autocasts=True,
    ),
    "fused": Kind(
        4,
        """
        {a}.addcmul({e}, {f}, value={n}); {a}.addcmul({c}, {e}, value={n}); {a}.lerp({c}, {p}); {a}.lerp({e}, {f})
        {a}.square()
        torch._foreach_add_([{a}], [{e}], alpha={n}); torch._foreach_mul_([{a}], {n})
        """,
        "computes",
        stable=True,
        elementwise=True,
    ),
    "quotient": Kind(
        6,
        """
        {a}.div({x}); {x} / {a}; {a}.reciprocal(); {a}.rsqrt(); {a}.pow({x}); {s} ** {a}; {a}.pow({n})
        {a}.addcdiv({c}, {e}, value={n})
        """,
        "rounds",
        has_one_formula=True,
        elementwise=True,
        sees_zero_sign=True,
    ),
    "remainder": Kind(
        4,
        """
        {a}.remainder({x}); {a}.fmod({x}); {x} % {a}; {a}.div({x}, rounding_mode="floor"); {a}.floor_divide({x})
        {a}.div({x}, rounding_mode="trunc"); {a}.floor(); {a}.ceil(); {a}.round(); {a}.trunc(); {a}.frac()
        """,
        "computes",
        elementwise=True,
        sees_zero_sign=True,
    ),
    "function": Kind(
        6,
        """
        {a}.exp(); {a}.log(); {a}.log1p(); {a}.expm1(); {a}.sqrt(); {a}.sin(); {a}.cos(); {a}.tanh(); {a}.sigmoid()
        {a}.erf(); F.gelu({a}); F.silu({a}); F.softplus({a}); F.elu({a}); F.mish({a}); F.logsigmoid({a})
        F.silu({a}, inplace=True); {a}.logaddexp({e}); {a}.hypot({e})
        """,
        "rounds",
        elementwise=True,
    ),
    "clamp": Kind(
        7,
        """
        {a}.relu(); {a}.clamp({s}, {r}); {a}.clamp(min={s}); {a}.clamp(max={c}); {a}.maximum({b}); {a}.minimum({b})
        F.hardtanh({a}); F.relu6({a}); F.threshold({a}, {p}, {n}); F.hardshrink({a}, {p}); {a}.sign()
        """,
        elementwise=True,
    ),
    "piecewise": Kind(
        3,
        """
        F.leaky_relu({a}, {p}); F.leaky_relu({a}, 0.25, inplace=True); F.softshrink({a}, {p}); F.hardsigmoid({a})
        F.hardswish({a}); {a}.atan()
        """,
        "rounds",
        elementwise=True,
    ),
    "comparison": Kind(
        7,
        """
        {a}.gt({x}); {a}.ge({x}); {a}.lt({x}); {a}.le({x}); {a}.eq({x}); {a}.ne({x}); {a}.isinf(); {a}.isnan()
        {a}.logical_and({b}); torch.logical_and({b}, {a}); {a}.logical_or({b}); {a}.logical_xor({b})
        {a}.logical_not(); {a}.bitwise_and({x}); {a}.bitwise_or({x}); {a}.bitwise_xor({x}); {a}.bitwise_not()
        {a}.nan_to_num(0, 3, -3)
        """,
        elementwise=True,
    ),
    "sum": Kind(
        5,
        """
        {a}.sum(); {a}.sum({d}, keepdim={keep}); {a}.cumsum({d}); {v}.index_add({d}, {i}, {e}, alpha={n})
        {v}.scatter_add({d}, {I}, {e}); {m}.trace()
        """,
        "computes",
        stable=True,
    ),
    "mean": Kind(
        3,
        """
        {a}.mean(); {a}.mean({d}, keepdim={keep}); F.mse_loss({a}, {e}); F.smooth_l1_loss({a}, {e})
        F.avg_pool1d({m}, 2, ceil_mode={keep}); F.interpolate({m}[None], scale_factor=2, mode="linear")
        """,
        "rounds",
        stable=True,
    ),
    "statistic": Kind(
        4,
        """
        {a}.softmax({d}); {a}.log_softmax({d}); {a}.logsumexp({d}); {v}.var({d}); {a}.norm(); {a}.prod({d})
        {a}.cumprod({d}); F.l1_loss({a}, {e})
        """,
        "rounds",
    ),
    "extreme": Kind(
        6,
        """
        {a}.max(); {a}.min(); {a}.amax({d}, keepdim={keep}); {a}.amin({d}); {a}.argmax(); {a}.argmin({d})
        {a}.max({d}).values; {a}.max({d}).indices; {a}.min({d}, keepdim={keep}).indices; {a}.any(); {a}.all({d})
        {a}.sort(dim={d}, stable=True).values; {a}.argsort(dim={d}, descending={keep}, stable=True)
        {a}.count_nonzero(); {a}.nonzero()
        """,
    ),
    "selection": Kind(
        2,
        """
        {v}.topk(2, {d}).values; {a}.sort({d}).values; {a}.cummax({d}).values; {v}.median({d}).values
        F.max_pool1d({m}, 2, ceil_mode={keep}); F.max_pool2d({m}[None], 2, ceil_mode={keep})
        """,
        breaks_ties=True,
    ),
    "product": Kind(
        5,
        """
        {m}.mm({w}); {v}.matmul({w}); {m} @ {m}.T; F.linear({v}, {w}); {m}.addmm({e}, {w}, beta={n}, alpha={n})
        torch.bmm({m}[None], {w}[None]); F.conv1d({m}.T, {w}[..., None])
        """,
        "computes",
        stable=True,
        autocasts=True,
    ),
    "backward": Kind(
        14,
        """
        {a}.sum().backward(retain_graph=True); {a}.backward({e}.detach().clone(), retain_graph=True)
        ({a} * {e}).sum().backward(retain_graph=True)
        """,
        "computes",
        stable=True,
    ),
}
