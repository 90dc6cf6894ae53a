"""Programs that the shim could make wrong, or that are silently wrong without it. Each runs cold and warm."""

import contextlib
import gc
import weakref

import harms
import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, python, rand, script, with_gradients

import autoshim
from autoshim import rewrites
from autoshim.dispatch.implementations import Implementation, Kind
from autoshim.session import session

CPU = torch.device("cpu")


def thrice(device, function, *inputs, **tolerances):
    for _ in range(3):
        assert_same_as_cpu(device, function, *inputs, **tolerances)


@pytest.mark.directml
@pytest.mark.parametrize("name", [name for name in vars(harms) if name.startswith("case_")])
def test_a_known_harm_is_gone(name, device, enable):
    def results(place):
        result = getattr(harms, name)(place)
        return [torch.as_tensor(each).detach().cpu() for each in (result if isinstance(result, tuple) else (result,))]

    want = results(CPU)
    enable()
    for _ in range(3):
        torch.testing.assert_close(results(device), want, equal_nan=True)


ALIASED = {
    "minus itself": lambda x: x.sub_(x),
    "plus a multiple of itself": lambda x: x.add_(x, alpha=3),
    "minus its data": lambda x: x.sub_(x.data, alpha=2),
    "plus a view of itself": lambda x: x.add_(x.view(3, 3), alpha=3),
    "a row minus itself": lambda x: (row := x[1]).sub_(row),
    "addcmul": lambda x: x.addcmul_(x, x, value=2),
    "addcdiv": lambda x: x.addcdiv_(x, x, value=2),
    "over itself": lambda x: x.div_(x, rounding_mode="floor"),
    "remainder": lambda x: x.remainder_(x),
    "pow": lambda x: x.abs_().pow_(x),
    "lerp": lambda x: x.lerp_(x, x),
    "comparison of bools": lambda x: (x > 0).le_(x[0] < 0),
    "into its second operand": lambda x: torch.sub(x * 3, x, alpha=2, out=x),
}


@pytest.mark.directml
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("function", ALIASED.values(), ids=ALIASED)
def test_an_operand_may_be_the_destination(function, mode, device, enable):
    enable()
    with mode():
        thrice(device, function, rand(3, 3))


RESHAPES = {
    "t_": lambda view: view.t_(),
    "transpose_": lambda view: view.transpose_(1, 0),
    "unsqueeze_": lambda view: view.unsqueeze_(1),
    "squeeze_": lambda view: view.unsqueeze_(0).squeeze_(0).t_().unsqueeze_(2).squeeze_(),
    "as_strided_": lambda view: view.as_strided_(view.shape[::-1], view.stride()[::-1]),
}


@pytest.mark.parametrize("view", [lambda x: x[1], lambda x: x[0], lambda x: x[1:].view(3, 3), lambda x: x[:, 1, 1:]])
@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_view_that_is_reshaped_in_place_keeps_its_gradient(view, reshape, dtype, device, enable):
    def program(x):
        base = x * 1
        part = view(base)
        assert reshape(part) is part
        part.mul_(rand(*part.shape, seed=1).to(x.device))
        return torch.cat([base.flatten(), part.flatten()])

    enable()
    thrice(device, with_gradients(program), rand(2, 3, 3, dtype=dtype).requires_grad_())


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 3), (2, 4)])
@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_views_keep_their_gradients_when_their_base_is_reshaped_in_place(reshape, shape, dtype, device, enable):
    def program(x):
        base = x * 1
        row, column = base[-1], base[:, 1]
        assert reshape(base) is base
        column.mul_(2)
        return torch.cat([base.flatten() * 4, row * 8])

    enable()
    thrice(device, with_gradients(program), rand(*shape, dtype=dtype).requires_grad_())


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["t_", "transpose_", "as_strided_"])
def test_a_tensor_that_is_reshaped_while_no_gradient_is_recorded_keeps_its_own(name, mode, dtype, device, enable):
    def program(x):
        first, second = x[0] * 1, x * 1
        row, part = first[1], second[1]
        with mode():
            RESHAPES[name](first), RESHAPES[name](part)
        return torch.cat([row * 2, part.flatten()])

    enable()
    thrice(device, with_gradients(program), rand(2, 3, 3, dtype=dtype).requires_grad_())


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_views_follow_a_base_that_gets_its_gradient_after_it_is_reshaped(reshape, dtype, device, enable):
    def program(x):
        written, leaf = x.detach().clone(), x.detach().clone()
        row, top, column = written[1], written[0], leaf[:, 1]
        reshape(written), reshape(leaf).requires_grad_()
        written.add_(x.view(written.shape))
        return torch.autograd.grad((row * top).sum() + (column * x[0]).sum(), [x, leaf])

    enable()
    thrice(device, program, rand(3, 3, dtype=dtype).requires_grad_())


SCRIPTS = """
def base_reshaped(x):
    base = x * 1
    row = base[1]
    base.t_()
    row.mul_(2)
    return base[0] + row * 4

def view_reshaped(x):
    base = torch.cat([x, x])
    part = base[2:5]
    part.t_()
    part.mul_(x)
    return base * 1
"""


@pytest.mark.directml
def test_torchscript_may_reshape_a_base_in_place(device, enable):
    enable()
    thrice(device, with_gradients(torch.jit.CompilationUnit(SCRIPTS).base_reshaped), rand(3, 3).requires_grad_())


@pytest.mark.directml
@pytest.mark.parametrize(("name", "dtype"), [("base_reshaped", torch.bfloat16), ("view_reshaped", torch.float32)])
def test_torchscript_raises_where_autograd_would_lose_a_views_place(name, dtype, device, enable):
    function = getattr(torch.jit.CompilationUnit(SCRIPTS), name)
    enable()
    thrice(device, function, rand(3, 3, dtype=dtype))
    with pytest.raises(RuntimeError, match="replace the inplace operation by an out-of-place one"):
        function(rand(3, 3).to(device, dtype).requires_grad_())


@pytest.mark.directml
def test_moving_the_start_of_a_base_with_gradients_raises(device, enable):
    enable()
    base = rand(3, 3).to(device).requires_grad_() * 1
    row = base[1]
    with pytest.raises(RuntimeError, match="moves the start"):
        row._base.as_strided_((2, 3), (3, 1), 3)


@pytest.mark.directml
def test_an_empty_view_may_grow_in_inference_mode(device, enable):
    def program(x):
        view = (x * 1)[:0].view(-1)
        with torch.inference_mode():
            view.as_strided_((2,), (1,))
        return view

    enable()
    thrice(device, with_gradients(program), rand(2, 3).requires_grad_())


OUTSIDE_THE_SOURCE = {
    "past its end": lambda x: x[1].as_strided((4,), (1,)),
    "in its gaps": lambda x: x[:, 1].as_strided((4,), (1,)),
    "in the gaps of one without an offset": lambda x: x[:, ::2].as_strided((4,), (1,))[1:],
    "in place": lambda x: x.diagonal().as_strided_((3,), (1,)),
}


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view_of", OUTSIDE_THE_SOURCE.values(), ids=OUTSIDE_THE_SOURCE)
def test_a_view_that_reaches_outside_its_source_keeps_its_gradients(view_of, dtype, device, enable):
    def program(x):
        base, late = x * 1, x.detach().clone()
        view, late_view = view_of(base), view_of(late)
        before = view * 1
        base.mul_(2), view.mul_(4), late.add_(x)
        return torch.cat([before, view, late_view, base.flatten()])

    enable()
    thrice(device, with_gradients(program), rand(3, 3, dtype=dtype).requires_grad_(), atol=0.1, rtol=0)


@pytest.mark.directml
def test_a_conjugate_view_raises_in_place_of_losing_the_gradients_of_its_gaps(device, enable):
    def program(x, step):
        base = x * 1
        view = base.conj()[:, 1].as_strided((2,), (step,))
        base.mul_(2)
        return view * 1

    enable()
    x = rand(3, 3, dtype=torch.complex64).requires_grad_()
    thrice(device, with_gradients(program), x, 3)
    with pytest.raises(RuntimeError, match="replace the inplace operation by an out-of-place one"):
        program(x.to(device), 1)


UNSEEN_BY_AUTOGRAD = {
    "aten.t_": lambda base, view: torch.inference_mode()(torch.ops.aten.t_)(view),
    "resize_": lambda base, view: view.resize_(1, 2, 2),
    "set_": lambda base, view: view.set_(base[1:, 1:]),
}


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("move", UNSEEN_BY_AUTOGRAD.values(), ids=UNSEEN_BY_AUTOGRAD)
def test_a_view_that_has_moved_raises_in_place_of_getting_its_old_gradient(move, dtype, device, enable):
    def program(x):
        base = x.detach().clone()
        move(base, view := base[1:, :2])
        base.add_(x)
        return view * 1

    enable()
    thrice(device, program, rand(3, 3, dtype=dtype))
    with pytest.raises(RuntimeError, match="replace the inplace operation by an out-of-place one"):
        program(rand(3, 3).to(device, dtype).requires_grad_())


def test_reshaping_a_saved_tensor_in_place_is_still_noticed(device, enable):
    enable()
    base = rand(3, 3).to(device).requires_grad_() * 1
    loss = base.sin().sum()
    base.t_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_slice_leaves_view_replay_as_it_was(device, enable):
    enable()
    rand(4, 4).to(device)[1:, 1]
    assert not torch._C._is_view_replay_enabled()


USES = {
    "index": lambda x: x[1, 1:] + 1,
    "view": lambda x: x.view(-1).sum(),
    "view of a slice": lambda x: x[1:].t().reshape(-1),
    "split": lambda x: torch.cat(x.chunk(2)[::-1]),
    "other dtype": lambda x: x[1].view(torch.int32 if x.itemsize == 4 else torch.int16).clone(),
    "gather": lambda x: x[torch.tensor([1, 0])],
}


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_tensor_may_cross_inference_mode(use, made_inside, dtype, device, enable):
    def program(x):
        with torch.inference_mode(made_inside):
            x = x * 2
        with torch.inference_mode(not made_inside):
            return use(x)

    enable()
    thrice(device, program, rand(4, 3, dtype=dtype))


WRITES = {
    "a view of the whole": lambda x: x[...].mul_(2),
    "a whole slice": torch.no_grad()(lambda x: x[:].mul_(2)),
    "a list": lambda x: torch._foreach_mul_([x], 2),
    "a list of views": lambda x: torch._foreach_add_([x[1]], [x[0]]),
    "a list, by a formula": lambda x: torch._foreach_lerp_([x], [x * 2], 0.5),
}


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.complex128])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_an_inference_tensor_or_a_saved_one_raises(write, dtype, device, enable):
    enable()
    for place in ("cpu", *[device] * 6):
        with torch.inference_mode():
            frozen = rand(3, 3).to(place, dtype) * 1
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            write(frozen)
        saved = rand(3, 3).to(place, dtype)
        loss = (saved * saved.clone().requires_grad_()).abs().sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


OUTS = {
    "mm": lambda x, out: torch.mm(x, x.t(), out=out),
    "cat": lambda x, out: torch.cat([x, x], out=out),
    "add": lambda x, out: torch.add(x, 1, out=out),
    "sum": lambda x, out: torch.sum(x, 0, out=out),
    "mean": lambda x, out: torch.mean(x.view(1, 1, 1, 1, 3, 4), 5, out=out),
    "cumsum": lambda x, out: torch.cumsum(x, 1, out=out),
}


@pytest.mark.directml
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("made_inside", [False, True])
@pytest.mark.parametrize("size", [0, 2, 50])
@pytest.mark.parametrize("function", OUTS.values(), ids=OUTS)
def test_out_is_resized_under_inference_mode(function, size, made_inside, device, enable):
    def program(x):
        with torch.inference_mode(made_inside):
            x, out = x * 1, x.new_zeros(size)
        with torch.inference_mode():
            return function(x, out), out

    enable()
    thrice(device, program, rand(3, 4))


COMPOSITE_OUTS = {
    "bitwise_and": lambda x, out: torch.bitwise_and((x * 9).long(), 6, out=out.long()),
    "bitwise_or": lambda x, out: torch.bitwise_or((x * 9).long(), 6, out=out.long()),
    "bitwise_xor": lambda x, out: torch.bitwise_xor((x * 9).long(), 6, out=out.long()),
    "deg2rad": lambda x, out: torch.deg2rad(x, out=out),
    "rad2deg": lambda x, out: torch.rad2deg(x, out=out),
    "softmax": lambda x, out: torch.softmax(x, 1, out=out),
    "log_softmax": lambda x, out: torch.log_softmax(x, 1, out=out),
    "logsumexp": lambda x, out: torch.logsumexp(x, 1, keepdim=True, out=out),
    "diag": lambda x, out: torch.diag(x, out=out),
    "linear": lambda x, out: F.linear(x, x, out=out),
    "stack": lambda x, out: torch.stack([x[0], x[1]], out=out),
    "_stack": lambda x, out: torch._stack([x[0], x[1]], out=out),
    "_chunk_cat": lambda x, out: torch._chunk_cat([x, x], 0, 2, out=out),
    "sort": lambda x, out: tuple(torch.sort(x, out=(out, out.long()))),
}


@pytest.mark.directml
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("in_inference_mode", [False, True])
@pytest.mark.parametrize("function", COMPOSITE_OUTS.values(), ids=COMPOSITE_OUTS)
def test_the_out_of_a_composite_op_is_resized(function, in_inference_mode, device, enable):
    @torch.inference_mode(in_inference_mode)
    def program(x):
        return [function(x, x.new_zeros(shape)) for shape in [(0,), (1,), (3, 7), (2, 3, 4)]]

    enable()
    thrice(device, program, rand(3, 4))


@pytest.mark.directml
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("function", [torch.floor_divide, torch.softmax, torch.log_softmax, torch.diag])
def test_the_out_of_an_op_without_a_derivative_joins_the_graph(function, device, enable):
    def program(x):
        out = function(x.clone().requires_grad_(), 1, out=x.new_empty(0))
        resized = function(x, 1, out=x.new_zeros(2, requires_grad=True).clone())
        return out.detach(), resized.detach(), torch.tensor(out.requires_grad, device=x.device)

    enable()
    thrice(device, program, rand(3, 4) * 9)


@pytest.mark.directml
@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_logsumexp_of_nothing_is_minus_infinity(in_inference_mode, device, enable):
    @torch.inference_mode(in_inference_mode)
    def program(x):
        return x.logsumexp(1), torch.logsumexp(x, 1, out=x.new_zeros(3))

    enable()
    thrice(device, program, rand(3, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64])
@pytest.mark.parametrize("name", ["eq_", "ne_", "lt_", "le_", "gt_", "ge_"])
def test_comparing_one_element_in_place_leaves_the_others(name, dtype, device, enable):
    def program(x):
        x, y = x.clone(), x.clone()
        getattr(x[0, 0], name)(3)
        getattr(y[0, :1], name)(y[1, 1])
        return x, y

    enable()
    thrice(device, program, torch.tensor([[2, 5, 4], [3, 6, 7]], dtype=dtype))


@pytest.mark.directml
@pytest.mark.parametrize("product", [torch.mm, torch.matmul, F.linear])
def test_autocast_leaves_a_call_with_out_alone(product, device, enable):
    def program(x):
        with torch.autocast(x.device.type, torch.float16):
            return product(x, x, out=torch.empty_like(x))

    enable()
    thrice(device, program, rand(3, 3))


def test_out_takes_what_has_no_gradient_and_refuses_what_has(device, enable):
    enable()
    x = rand(3).to(device).requires_grad_()
    assert torch.equal(torch.gt(x, 0, out=x.new_empty(3, dtype=torch.bool)).cpu(), rand(3) > 0)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torch.add(x, 1, out=x.new_empty(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_kernel_that_replaces_its_output_is_not_disturbed(dtype, enable):
    def losses():
        x, y = rand(64, 33, dtype=dtype), rand(64, 33, dtype=dtype, seed=1)
        return F.mse_loss(x.half(), y.half()), F.smooth_l1_loss(x, y), torch.mean(x, 0, out=x.new_empty(0))

    want = losses()
    enable()
    with torch.inference_mode():  # It adds hooks.
        pass
    torch.testing.assert_close(losses(), want, rtol=0, atol=0)


def test_a_device_that_is_not_served_is_not_disturbed(device):
    def uses():
        x = torch.tensor([1.0, -2, 3]).to(device)
        return repr(x), x.abs().tolist(), x[x > 0].tolist(), x.sort()[0].tolist(), torch.isin(x, x).tolist()

    want = uses()
    with autoshim.enable(devices=["cuda"], report=False):
        assert uses() == want


@pytest.mark.directml
def test_the_plugins_fused_functions_take_stand_ins(device, enable):
    import torch_directml

    enable()
    x, weight = rand(1, 2, 8, dtype=torch.bfloat16), rand(8, dtype=torch.bfloat16, seed=1)
    got = torch_directml.rmsnorm(x.to(device), weight.to(device), 1e-6)
    torch.testing.assert_close(got.cpu(), F.rms_norm(x.float(), [8], weight.float(), 1e-6).bfloat16())


def test_enable_and_disable_leave_nothing_behind(backend, device):
    installed = []
    for _ in range(4):
        with autoshim.enable(devices=[backend.device_type], report=False):
            installed.append(weakref.ref(session.installations[backend.key]))
            rand(3).to(device).lerp(rand(3).to(device), 0.5)[1:].sum()
    gc.collect()
    # PyTorch keeps the last kernel that was registered for each op.
    assert [installation() for installation in installed[:-1]] == [None] * 3


@pytest.mark.parametrize("error", [TypeError, IndexError, RuntimeError])
def test_a_bug_in_a_formula_is_not_a_quiet_trip_to_the_cpu(error, device, enable, monkeypatch):
    def broken(tensor):
        raise error("a bug")

    enable('rule = [{ op = "digamma", route = "rewrite" }]')
    monkeypatch.setitem(rewrites.table(), "aten::digamma", [Implementation("aten::digamma", broken, Kind.FORMULA)])
    with pytest.raises(error, match="a bug"):
        rand(3).to(device).digamma()


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: torch.lerp(x, x[:2], 0.5),
        lambda x: x[:1].lerp_(x, 0.5),
        lambda x: x.kthvalue(999),
        lambda x: x.cummax(5),
        lambda x: torch.linalg.inv(x[:2]),
    ],
)
def test_strict_does_not_hide_the_programs_own_mistake(mistake, size, device, enable):
    with pytest.raises((RuntimeError, IndexError)) as on_the_cpu:
        mistake(rand(size, size))
    enable('rule = [{ op = ["lerp", "kthvalue", "cummax"], route = "rewrite" }]', strict=True)
    with pytest.raises((RuntimeError, IndexError)) as here:
        mistake(rand(size, size).to(device))
    assert here.type is on_the_cpu.type


@pytest.mark.directml
def test_a_bfloat16_write_that_runs_out_of_memory_changes_nothing(tmp_path):
    source = """
        import autoshim, torch, torch_directml
        autoshim.enable(report=False)
        x = torch.full((16_000_000,), 256, dtype=torch.bfloat16).to(torch_directml.device())
        try:
            x.add_(2.5)
        except torch.cuda.OutOfMemoryError:
            print(x[:1].float().item())
    """
    done = python(script(tmp_path, source), env={"SOFTDML_MEMORY_MB": "400"})
    assert done.stdout.split() == ["256.0"], done.stderr
