import contextlib
import copy
import gc
import threading

import pytest
import torch
from backends.directml import view_programs
from support import assert_same_as_cpu, device_traffic, python, rand, with_gradients

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize(
    ("dtype", "differentiable"), [(torch.float32, False), (torch.int64, False), (torch.float32, True)]
)
def test_random_programs_of_views_and_writes_match_the_cpu(device, dtype, differentiable):
    for seed in range(25):
        text, want, got = view_programs.run(seed, device, dtype, differentiable)
        torch.testing.assert_close(got, want, **EXACT, msg=lambda difference, text=text: f"{text}\n{difference}")


ALIASES = {
    "row": lambda x: x[1],
    "column": lambda x: x[:, 1],
    "view of a view": lambda x: x[1:].t()[2:].unsqueeze(0),
    "transpose": lambda x: x.t(),
    "split": lambda x: x.split(3, 1)[1],
    "chunk": lambda x: x.chunk(2)[0],
    "unbind": lambda x: x.unbind(1)[2],
    "unfold": lambda x: x[1].unfold(0, 2, 2),
    "diagonal": lambda x: x.diagonal(1),
    "detach": lambda x: x[1].detach().view(2, 2),
    "data": lambda x: x.data[1:].data.view(-1),
    "parameter": lambda x: torch.nn.Parameter(x[2], requires_grad=False)[:2],
    "set_": lambda x: x.new_empty(0).set_(x[1]),
}


@pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)
def test_writes_pass_both_ways_between_a_view_its_base_and_their_other_views(device, alias):
    def program(x):
        view, others = alias(x), [x[1], x[:, 2:], x.view(-1)]
        view.mul_(2)
        seen = [other.clone() for other in others]
        x.view(-1).add_(1)
        seen.append(view.clone())
        others[0].neg_()
        return seen, view, others

    with device_traffic() as spent:
        program(rand(3, 4).to(device))
    assert spent["device_to_host_copies"] == 0
    assert_same_as_cpu(device, program, rand(3, 4), **EXACT)


def test_a_gradient_that_autograd_took_from_a_view_is_an_alias_like_any_other(device):
    def program(*parts):
        (torch.cat(parts) * torch.arange(6.0, device=parts[0].device)).sum().backward()
        parts[1].grad[:1] = 9
        parts[2].grad.mul_(2)
        return [part.grad for part in parts]

    assert_same_as_cpu(device, program, *(rand(2).requires_grad_() for _ in range(3)))


def test_gradients_through_views_are_right_in_a_new_thread(device):
    def program(x):
        y = x * 1
        y[1].mul_(3)
        y[:, 2].unsqueeze(0).mul_(x[:, 0])
        return y

    errors = []

    def check():
        try:
            assert_same_as_cpu(device, with_gradients(program), rand(3, 4).requires_grad_())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=check)
    thread.start()
    thread.join()
    assert errors == []


def test_second_derivatives_pass_through_the_views_that_backward_formulas_write(device):
    def program(x):
        y = x * 1
        y[1].mul_(x[2])
        (first,) = torch.autograd.grad((y[1:, 1:] * y.diagonal(1)).sum(), x, create_graph=True)
        return first * first

    assert_same_as_cpu(device, with_gradients(program), rand(3, 4).requires_grad_())


def test_view_replay_is_left_as_it_was_found(device):
    x = rand(3, 4).to(device)
    x[1], x.t()
    assert not torch._C._is_view_replay_enabled()


def test_offsets_count_from_the_start_of_the_buffer(device):
    def program(x):
        row = x[1]
        offsets = [row.storage_offset(), row[1:].storage_offset(), row.detach().storage_offset()]
        before, past = row.as_strided((2,), (1,), 1), torch.as_strided(row, (2,), (4,), storage_offset=5)
        with torch.device(x.device):
            under_a_mode = row.as_strided((2,), (1,), 6), torch.as_strided(row, (2,), (1,), 6)
        return offsets, before, past, under_a_mode, row.as_strided((2,), (4,)), x[2].as_strided_((2,), (1,), 3)

    assert_same_as_cpu(device, program, rand(3, 4), **EXACT)
    within = with_gradients(lambda x: x[1].as_strided((2,), (1,), 5))
    assert_same_as_cpu(device, within, rand(3, 4).requires_grad_(), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_functional_forms_of_memory_ops_leave_their_operands_alone(device, dtype):
    def program(x):
        copies = torch.ops.aten.copy(x, x[1]), torch.as_strided_copy(x[1], (2,), (1,), 6)
        return copies, torch.ops.aten.set.source_Tensor(x, x[1]), torch.ops.aten.set(x)

    assert_same_as_cpu(device, program, rand(3, 4, dtype=dtype), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_lazy_clone_is_a_copy(device, dtype):
    assert_same_as_cpu(device, lambda x: (torch._lazy_clone(x).add_(1), x), rand(3, 4).to(dtype), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_view_that_is_reshaped_in_place_keeps_its_hooks_and_stays_a_leaf(device, dtype):
    def program(x):
        hooked, leaf = (x * 1)[1], x.detach().clone()[1].requires_grad_()
        hooked.register_hook(lambda gradient: gradient * 2)
        torch.no_grad()(leaf.unsqueeze_)(0)
        (hooked.unsqueeze_(0) * leaf).sum().backward()
        return x.grad, leaf.grad

    assert_same_as_cpu(device, program, rand(3, 4, dtype=dtype).requires_grad_())


def test_a_shallow_copy_shares_its_elements(device):
    assert_same_as_cpu(device, lambda x: (copy.copy(x[1]).mul_(2), copy.copy(x).add_(1)), rand(3, 4), **EXACT)


def test_torchscript_still_knows_as_strided():
    def tail(x):
        return torch.as_strided(x, [2], [1], 1)

    assert torch.jit.script(tail)(torch.arange(3)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda x: x[1].as_strided((9,), (1,), 4), "out of bounds"),
        (lambda x: x[1].as_strided((1,), (1,), -1), "invalid storage offset"),
        (lambda x: x.as_strided((2,), (-1,), 4), "Negative strides"),
        (lambda x: x[1:].t().view(-1), "not compatible"),
        (lambda x: x.split([1, 1]), "sum exactly to 3"),
        (lambda x: x[:, 1:].view(torch.int64), "divisible by 2"),
    ],
)
def test_an_impossible_view_raises(device, view, message):
    with pytest.raises(RuntimeError, match=message):
        view(rand(3, 4).to(device))


def test_reshaping_in_place_leaves_the_shapes_of_aliases_alone(device):
    def program(x):
        detached, row = x.detach().t_(), x[1].unsqueeze_(0)
        row.mul_(2)
        x[1:].transpose_(0, 1)[0] = 5
        return detached, row, x[:, 1:2].squeeze_(1)

    assert_same_as_cpu(device, program, rand(3, 4), **EXACT)


def test_resize_keeps_values_and_aliases_while_the_buffer_has_room(device):
    def program(x):
        tail = x[2:]
        shrunk = x.resize_(2).clone()
        x.resize_(2, 3).add_(1)
        return shrunk, tail.clone(), x.clone().resize_(4, 4).view(-1)[:6], x[1].resize_(5)[:3]

    assert_same_as_cpu(device, program, rand(6), **EXACT)


def _grow_the_base(x):
    views = [x[1], x[:, 1:], x.detach(), x.view(torch.int32)]
    x.resize_(5, 4)[3:] = 7
    x.mul_(2)
    views[1].add_(1)
    x.resize_(30)[20:] = 0
    views[0].neg_()
    return views, [view.data_ptr() - x.data_ptr() for view in views]


def _grow_a_view(x):
    last = x[2].resize_(6).fill_(3)
    x.add_(1)
    return last, last.storage_offset()


def _grow_an_out(x):
    row = x[1]
    torch.mul(torch.ones(4, 4, dtype=x.dtype, device=x.device), 5, out=x)
    return row


def _fill_empty_slices(x):
    torch.sum(x[2].clone(), -1, out=x[:0])
    return x[1:1].resize_(2).fill_(9), x[:, 3:3].resize_(1).fill_(8), x[3:].resize_(2).fill_(7)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("program", [_grow_the_base, _grow_a_view, _grow_an_out, _fill_empty_slices])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_follow_a_tensor_that_grows(device, program, dtype):
    assert_same_as_cpu(device, program, rand(3, 4, dtype=dtype), **EXACT)


def test_a_view_in_another_dtype_that_would_outgrow_its_base_is_refused(device):
    with pytest.raises(RuntimeError, match="cannot outgrow its base"):
        rand(4).to(device).view(torch.int32).resize_(5)


def test_is_set_to_tells_whether_two_tensors_are_the_same_view(device):
    x = rand(3, 4).to(device)
    assert [x[1].is_set_to(other) for other in (x[1:][0], x[2], x.clone()[1])] == [True, False, False]
    assert x.set_().shape == (0,)


def test_a_view_of_another_dtype_shares_its_bits_both_ways(device):
    def program(x):
        words, octets, longs = x.view(torch.int32), x[1].view(torch.uint8), x.view(torch.int64)
        words[1].bitwise_xor_(torch.full_like(words[1], 5))
        seen = [x.clone(), octets.clone()]
        x.mul_(2)
        octets[1] = 7
        longs[2] = longs[0]
        return seen, words, octets, longs, octets.view(torch.int16)

    assert_same_as_cpu(device, program, rand(3, 4), **EXACT)


class Tagged(torch.Tensor):
    pass


def test_ordinary_tensors_can_be_viewed_and_written_in_inference_mode(device):
    def program(x):
        with torch.inference_mode():
            views = [x[...], x[1], x.t(), x.view(-1), x[0].t(), x.reshape(2, 6), *x.split(2), x.view(torch.int32)]
            made = x * 2
            made[1].add_(1)
            x[1:].t().add_(3)
            resized = torch.mul(x, x, out=x.new_empty(0))
        return views, made, resized, [view.is_inference() for view in (views[1], made[1])]

    assert_same_as_cpu(device, program, rand(3, 4), **EXACT)


def test_a_negative_view_keeps_its_sign_or_raises(device):
    assert_same_as_cpu(device, lambda z: z.conj().imag * 1, rand(3, dtype=torch.complex64), **EXACT)
    with pytest.raises(RuntimeError, match="Use `neg`"):
        torch._neg_view(rand(3).to(device))


def test_subclasses_can_still_be_made_after_inference_mode(device):
    x = rand(3).to(device).requires_grad_()
    with torch.inference_mode():
        assert type(x.detach().as_subclass(Tagged) + 1) is Tagged
    assert type(Tagged(x.detach())) is Tagged
    (x.as_subclass(Tagged) * 2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_buffer_is_freed_with_its_last_view(device):
    from autoshim.backends.directml import aliasing, queue, records

    gc.disable()
    try:
        x = rand(3, 4).to(device)
        views, buffer = [x[1].mul_(2), x.view(torch.int32)], records.locate(x).buffer
        assert buffer in aliasing.anchors
        views.clear()
        queue.drain(device)
        assert buffer not in aliasing.anchors
    finally:
        gc.enable()


def test_forward_mode_derivatives_pass_through_views_and_writes(device):
    def function(x):
        y = x.t().sin()
        y[1].mul_(x[:, 2])
        return y[1:].lerp(y[:-1], 0.25)

    assert_same_as_cpu(device, lambda x: torch.func.jvp(function, (x,), (x.cos(),)), rand(3, 4))


TRANSFORMS = {
    "grad": torch.func.grad,
    "hessian": torch.func.hessian,
    "vmap of grad": lambda function: lambda x: torch.func.vmap(torch.func.grad(function), 1)(torch.stack([x, -x], 1)),
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_function_transforms_follow_writes_to_views(device, transform):
    def function(x):
        y = x * 1
        row = y[1]
        y[1:, 2] = x[0, :2]
        y.diagonal(1).mul_(2)
        return (y * x).sum() + (row * x[2]).sum()

    assert_same_as_cpu(device, transform(function), rand(3, 4))


@pytest.mark.parametrize("slices", [contextlib.nullcontext, view_programs.every_slice_a_mirror])
@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_function_transforms_see_the_offsets_and_strides_of_the_cpu(device, transform, slices):
    def function(x):
        column = x[1:, 1]
        moved = column.as_strided((2,), (4,), 5)
        return (moved * column.as_strided(column.shape, column.stride(), column.storage_offset())).sum()

    with slices():
        assert_same_as_cpu(device, transform(function), rand(2, 3, 4) if transform is torch.func.vmap else rand(3, 4))


def test_a_build_whose_records_cannot_be_found_is_refused():
    done = python(
        "-c",
        "import autoshim, torch, torch_directml; from autoshim.backends.directml import records\n"
        "records._follow = lambda addresses, field: [0]\n"
        "autoshim.enable(report=False)\n"
        "print(torch.arange(4.0, device=torch_directml.device())[1:].var().item())",
    )
    assert done.stdout == ""
    assert "AutoshimError: autoshim does not know how this build" in done.stderr


def test_a_write_raises_once_data_has_moved_a_view_within_its_base(device):
    base = rand(8).to(device).requires_grad_() * 1
    view = base[2:4]
    view.data = base.detach()[4:6]
    with pytest.raises(RuntimeError, match="view"):
        base.mul_(2)
        view.sum().backward()
