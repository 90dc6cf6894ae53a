"""Random programs of views and in-place writes, run on the CPU and on a device side by side.

As a script it counts the right ones: view_programs.py COUNT [--bare | --mirrors]
"""

import contextlib
import random
from unittest import mock

import torch


@contextlib.contextmanager
def every_slice_a_mirror():
    """Have the smallest slice with gaps take the way that large ones do."""
    from autoshim.backends.directml import slicing

    with mock.patch.multiple(slicing, LARGE_RATIO=0, LEAST_SAVING_AT_A_LARGE_RATIO=-(2**32)):
        slicing._layout.cache_clear()
        yield
    slicing._layout.cache_clear()


def _dim(rng, tensor):
    return rng.randrange(-tensor.dim(), tensor.dim())


OTHER = {torch.float32: torch.int32, torch.int64: torch.float64, torch.uint8: torch.int8, torch.bfloat16: torch.int16}


def _slice(rng, length):
    start = rng.randrange(length)
    return f"{start}:{rng.randint(start + 1, length)}:{rng.choice([1, 1, 2])}"


def _index(rng, tensor):
    parts = [rng.choice([":", str(rng.randrange(n)), _slice(rng, n)]) for n in tensor.shape]
    return ", ".join(parts[: rng.randint(1, len(parts))])


def view_of(rng, t, differentiable):
    """An expression for a view of `t`."""
    choices = ["t.unsqueeze(0)", "t[...]", "t.view_as(t)", "t.squeeze()", "t.contiguous()"]
    if not differentiable:
        choices += ["t.detach()", "t.data", "t.view(OTHER[t.dtype]).view(t.dtype)"]
    if t.is_contiguous():
        choices += ["t.view(-1)", "t.reshape(1, -1)", "t.flatten()"]
    if t.dim():
        dim = _dim(rng, t)
        length = t.shape[dim]
        size, at = rng.randint(1, length), rng.randrange(length)
        choices += [f"t[{_index(rng, t)}]"] * 5
        choices += [f"t.select({dim}, {at})", f"t.narrow({dim}, {at}, {rng.randint(1, length - at)})"]
        choices += [f"t.unfold({dim}, {size}, {size + rng.randrange(2)})", f"t.unflatten({dim}, (1, -1))"]
        choices += [f"t.as_strided(({length - at},), (t.stride({dim}),), t.storage_offset() + {at} * t.stride({dim}))"]
        if not differentiable:  # Autograd forbids writing to one of several results.
            choices += [f"t.split({size}, {dim})[{at // size}]", f"t.chunk(2, {dim})[-1]", f"t.unbind({dim})[{at}]"]
            choices += [f"t.split([{at}, {length - at}], {dim})[1]", f"t.tensor_split([{at}], {dim})[1]"]
    if t.dim() > 1:
        choices += [f"t.permute({rng.sample(range(t.dim()), t.dim())})", "t.transpose(0, -1)", "t.movedim(0, 1)"]
        choices += [f"t.diagonal({rng.randint(1 - t.shape[0], t.shape[1] - 1)})"]
    return rng.choice(choices)


def write_to(rng, t, differentiable):
    """A statement that writes to `t`. It may use `x`, of the same shape and dtype, and `mask`."""
    k = rng.randint(2, 5)
    choices = [f"t.fill_({k})", "t.zero_()", "t.copy_(x)", "t.add_(x)", f"t.mul_({k})", f"t.masked_fill_(mask, {k})"]
    choices += ["t.neg_()", "t -= x", f"t += {k}", f"t[...] = {k}", "t.fill_(x.flatten()[0])"]
    if t.dim():
        index, dim = _index(rng, t), _dim(rng, t) % t.dim()
        choices += [f"t[{index}] = {k}", f"t[{index}] = x[{index}]", f"t[{index}] += x[{index}]", "t.copy_(x[0])"]
    if differentiable:
        return rng.choice(choices)
    choices += ["t.copy_(x.cpu())", "t.abs_()", f"t.clamp_(-{k}, {k})", "t.relu_()", f"t[mask] = {k}"]
    choices += ["torch.add(x, x, out=t)", "torch.mul(t, x, out=t)", "torch.maximum(t, x, out=t)"]
    choices += ["torch.where(mask, x, t, out=t)", "t.masked_scatter_(mask, x)", "torch._foreach_add_([t], [x])"]
    choices += ["torch.sum(torch.stack([x, x]), 0, out=t)", "t.data.add_(x)"]
    if t.dim():
        at = f"torch.tensor([{rng.randrange(t.shape[dim])}], device=t.device)"
        first = f"x.narrow({dim}, 0, 1)"
        choices += [f"t.index_fill_({dim}, {at}, {k})", f"t.index_add_({dim}, {at}, {first})"]
        choices += [f"t.index_copy_({dim}, {at}, {first})", f"t.scatter_({dim}, {at}.expand_as({first}), {first})"]
        choices += [f"t[{':, ' * dim}{at}] = {first}", f"torch.cumsum(x, {dim}, out=t)", "t.copy_(x[0].cpu())"]
        choices += [f"torch.cat(x.split(1, {dim}), {dim}, out=t)"]
    if t.dim() > 1:
        choices += ["t.tril_()"]
    if t.is_floating_point():
        choices += ["t.addcmul_(x, x)", "t.lerp_(x, 0.5)", "t.div_(2)", "t.floor_()"]
    else:
        choices += ["t.bitwise_xor_(x)", "t.bitwise_not_()"]
    return rng.choice(choices)


def run(seed, device, dtype, differentiable=False, steps=12, with_layouts=True):
    """Run one program. Returns its text, and what it ends with on the CPU and on the device."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def values(shape):
        made = torch.randint(-9, 10, shape, generator=generator).to(dtype)
        return [made.to(where, copy=True).requires_grad_(differentiable) for where in ("cpu", device)]

    leaves = [values([rng.randint(2, 4) for _ in range(rng.randint(1, 3))])]
    live, text = [[leaf.clone() for leaf in leaves[0]]], [f"t0 = {list(leaves[0][0].shape)}"]
    for _ in range(steps):
        chosen = rng.randrange(len(live))
        pair = live[chosen]
        if rng.random() < 0.5 and pair[0].dim() < 4:
            code = view_of(rng, pair[0], differentiable)
            text.append(f"t = t{chosen}; t{len(live)} = {code}")
            live.append([eval(code, {"t": t, "OTHER": OTHER}) for t in pair])
        else:
            code = write_to(rng, pair[0], differentiable)
            text.append(f"t = t{chosen}; {code}")
            leaves.append(values(pair[0].shape))
            mask = torch.rand(pair[0].shape, generator=generator) < 0.5
            for t, x in zip(pair, leaves[-1], strict=True):
                exec(code, {"torch": torch, "t": t, "x": x, "mask": mask.to(t.device)})

    def layout(t, first):
        """Axes of length 1 may have any stride."""
        steps = [step for step, length in zip(t.stride(), t.shape, strict=True) if length > 1]
        shares = t.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        return torch.tensor([*steps, t.storage_offset(), t.is_contiguous(), shares])

    results = [[pair[side].detach().cpu() for pair in live] for side in (0, 1)]
    for side, found in enumerate(results if with_layouts else ()):
        found += [layout(pair[side], live[0][side]) for pair in live]
    if differentiable:
        weights = [values(pair[0].shape) for pair in live]
        for side, found in enumerate(results):
            loss = sum((t[side] * weight[side].detach()).sum() for t, weight in zip(live, weights, strict=True))
            grads = torch.autograd.grad(loss, [leaf[side] for leaf in leaves], allow_unused=True)
            found += [grad.cpu() for grad in grads if grad is not None]
    return "\n".join(text), *results


def is_right(seed, device, dtype, differentiable=False, with_layouts=True):
    try:
        _, want, got = run(seed, device, dtype, differentiable, with_layouts=with_layouts)
    except (RuntimeError, IndexError):
        return False
    return len(got) == len(want) and all(map(torch.equal, got, want))


if __name__ == "__main__":
    import sys

    import torch_directml

    import autoshim

    count, is_bare = int(sys.argv[1]), "--bare" in sys.argv
    with (
        contextlib.nullcontext() if is_bare else autoshim.enable(report=False),
        every_slice_a_mirror() if "--mirrors" in sys.argv else contextlib.nullcontext(),
    ):
        for dtype, differentiable in [(torch.float32, False), (torch.int64, False), (torch.float32, True)]:
            programs = (
                is_right(seed, torch_directml.device(), dtype, differentiable, not is_bare) for seed in range(count)
            )
            print(f"{dtype}{' with gradients' * differentiable}: {sum(programs)} of {count} programs are right")
