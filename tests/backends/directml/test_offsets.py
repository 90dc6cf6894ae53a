"""Offsets and strides mean what they do on the CPU, by whichever way a program reaches `as_strided`."""

import contextlib
import io

import pytest
import torch
from backends.directml import view_programs
from support import assert_same_as_cpu, python, rand, script, with_gradients
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import autoshim

pytestmark = [
    pytest.mark.directml,
    pytest.mark.usefixtures("shimmed"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]

EXACT = {"rtol": 0, "atol": 0}
DTYPES = [torch.float32, torch.bfloat16, torch.complex64]
aten = torch.ops.aten


@pytest.fixture(params=["window", "mirror"])
def _slices(request):
    with view_programs.every_slice_a_mirror() if request.param == "mirror" else contextlib.nullcontext():
        yield


def literal(part):
    return part.as_strided([2, 2], [6, 1], 9)


def relative(part):
    return torch.as_strided(part, [2, 2], [part.stride(0), part.stride()[1]], part.storage_offset() + 1)


def literal_strides(part):
    return part.as_strided([2], [7])


def copied(part):
    return torch.as_strided_copy(part, [2], [1], 3)


def copied_into(part):
    return torch.as_strided_copy(part, [2], [1], 3, out=part.new_empty([2]))


def scattered(part):
    return part.as_strided_scatter(part.new_ones([3]), [3], [2], 7)


def moved(part):
    return part.detach().as_strided_([2], [1], 3)


def unsafe_view(part):
    return torch.ops.aten._unsafe_view(part[1], [2, 1])


def geometry(part):
    return part * part.storage_offset() + part.stride(0)


def in_a_branch(part):
    if part.dim() > 1:
        part = literal(part)
    return part


def forked(part):
    return torch.jit.wait(torch.jit.fork(literal, part))


FUNCTIONS = [literal, relative, literal_strides, copied, copied_into, scattered, moved, unsafe_view, geometry]


def written(function):
    """A program that applies a function to some columns, and then writes to the result and to the base."""

    def program(x):
        result = function(x[1:, 2:4]).mul_(2)
        x.add_(1)
        return result

    return program


@pytest.mark.usefixtures("_slices")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [*FUNCTIONS, in_a_branch, forked])
def test_torchscript_counts_as_the_cpu_does(device, function, mode, dtype):
    for form in function, torch.jit.script(function):
        for _ in range(3):  # The executor optimizes a graph after its first runs.
            assert_same_as_cpu(device, mode()(written(form)), rand(4, 6, dtype=dtype))


OPERATORS = {
    "packet": lambda part: aten.as_strided(part, [2, 2], [6, 1], 9),
    "overload": lambda part: aten.as_strided.default(part, [2], [7]),
    "keywords": lambda part: aten.as_strided(self=part, size=[2], stride=[1], storage_offset=3),
    "in place": lambda part: aten.as_strided_.default(part.detach(), [2], [1], 3),
    "copy": lambda part: aten.as_strided_copy.default(part, [2], [1], 3),
    "out": lambda part: aten.as_strided_copy.out(part, [2], [1], 3, out=part.new_empty(2)),
    "scatter": lambda part: aten.as_strided_scatter.default(part, part.new_ones(3), [3], [2], 7),
    "queries": lambda part: part * aten.sym_storage_offset(part) + aten.stride(part)[0] + aten.sym_stride.int(part, 0),
    "prims": lambda part: torch.ops.prims.as_strided(part, [2], [1], 3),
    "slice_inverse": lambda part: aten.slice_inverse(part[1:], part, 0, 1),
}


@pytest.mark.usefixtures("_slices")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", OPERATORS.values(), ids=OPERATORS)
def test_torch_ops_counts_as_the_cpu_does(device, function, dtype):
    assert_same_as_cpu(device, written(function), rand(4, 6, dtype=dtype))


@pytest.mark.usefixtures("_slices")
@pytest.mark.parametrize("function", [literal, OPERATORS["packet"], unsafe_view])
def test_gradients_follow(device, function):
    form = function if function is OPERATORS["packet"] else torch.jit.script(function)
    program = with_gradients(lambda x: form(x[1:, 2:4] if function is unsafe_view else x[1:, 2:5]))
    assert_same_as_cpu(device, program, rand(4, 6).requires_grad_(), **EXACT)


@pytest.mark.parametrize("function", [literal, torch.jit.script(literal), OPERATORS["packet"], unsafe_view])
def test_torch_func_follows(device, function):
    gradient = torch.func.grad(lambda x: function(x[1:, 2:4] if function is unsafe_view else x[1:]).square().sum())
    assert_same_as_cpu(device, gradient, rand(4, 6), **EXACT)


class Relay(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Decomposing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.t.default:
            return aten.as_strided(args[0], args[0].shape[::-1], args[0].stride()[::-1], args[0].storage_offset())
        return func(*args, **kwargs or {})


@pytest.mark.usefixtures("_slices")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", [Relay, Decomposing, lambda: torch.device("cpu")])
@pytest.mark.parametrize(
    "function", [literal, relative, torch.jit.script(relative), OPERATORS["packet"], unsafe_view, Tensor.t]
)
def test_a_mode_does_not_translate_twice(device, function, mode, dtype):
    def program(x):
        with mode(), mode():
            return function(x[1:, 2:4])

    assert_same_as_cpu(device, program, rand(4, 6, dtype=dtype), **EXACT)


def test_a_wrapper_subclass_counts_as_its_inner_tensors_do(device):
    assert_same_as_cpu(device, lambda x: literal(TwoTensor(x[1:], x[1:].detach())).a, rand(4, 6), **EXACT)


def framed(x):
    return torch.stft(x[1:, 2:10], 4, 2, window=x[0, :4], center=False, return_complex=True).abs()


def with_a_write(x):
    y = x * 1
    y[1:].as_strided([2], [3], 14).mul_(3)
    return y.sum()


@pytest.mark.usefixtures("_slices")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: literal(x[1:, 2:4]),
        lambda x: relative(x[1:, 2:4]),
        framed,
        lambda x: torch.autograd.grad(with_a_write(x.requires_grad_()), x),
    ],
)
def test_a_graph_from_make_fx_repeats_its_function(device, function):
    graph = make_fx(function)(rand(4, 12).to(device))
    x = rand(4, 12, seed=1)
    for run in graph, torch.fx.Interpreter(graph).run:
        torch.testing.assert_close(run(x.to(device)), function(x.clone()), check_device=False)


@pytest.mark.parametrize("function", [literal, OPERATORS["packet"], torch.jit.script(literal)])
def test_a_compiled_function_counts_as_the_cpu_does(device, function):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(x[1:, 2:4]) + 1)
    for seed in range(4):
        x = rand(4, 6, seed=seed)
        torch.testing.assert_close(compiled(x.to(device)).cpu(), literal(x[1:, 2:4]) + 1)


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, part: Tensor, start: int = 9, scale: float = 1.0) -> Tensor:
        self.calls += 1
        return part.as_strided([2], [1], start) * scale


@torch.jit.interface
class Layer(nn.Module):
    def forward(self, part: Tensor, start: int, scale: float) -> Tensor:
        pass


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Strided(), Strided()])

    def forward(self, part: Tensor, index: int) -> Tensor:
        layer: Layer = self.layers[index]
        return layer.forward(part, 3, 2.0)


def test_a_script_module_keeps_its_state_and_its_defaults(device):
    def program(x):
        module, outer = torch.jit.script(Strided().to(x.device)), torch.jit.script(Outer().to(x.device))
        results = module(x[1:]), module(x[1:], scale=2.0), module(start=3, part=x[1:]), outer(x[1:], 1)
        return results, module.calls, outer.layers[1].calls

    assert_same_as_cpu(device, program, rand(4, 6), **EXACT)
    with pytest.raises(RuntimeError, match="Unknown keyword argument 'begin'"):
        torch.jit.script(Strided())(rand(4, 6), begin=3)


@torch.jit.interface
class Helper:
    def pick(self, part: Tensor) -> Tensor:
        pass

    def log(self, calls: list[int]) -> None:
        pass


@torch.jit.script
class Picker:
    def __init__(self):
        self.start = 9

    def pick(self, part: Tensor) -> Tensor:
        return part.as_strided([2], [1], self.start)

    def log(self, calls: list[int]) -> None:
        calls.append(1)


def test_only_the_calls_on_an_interface_that_need_it_go_through_python(device):
    class Caller(nn.Module):
        def forward(self, helper: Helper, part: Tensor) -> Tensor:
            calls = [1]
            helper.log(calls)  # Python would get a copy of the list.
            return helper.pick(part) * len(calls)

    assert_same_as_cpu(device, lambda x: torch.jit.script(Caller())(Picker(), x[1:]), rand(4, 6), **EXACT)
    assert torch.equal(torch.jit.script(Caller())(Picker(), rand(12)), rand(12)[9:11] * 2)


def test_a_method_of_a_cpp_class_has_no_graph_to_change():
    packed = torch.ops.quantized.linear_prepack(torch.quantize_per_tensor(rand(3, 3), 0.1, 0, torch.qint8), rand(3))
    assert torch.equal(packed.unpack()[1], rand(3))


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x[1:, 2:4]) + 1


TRACED = {
    "literal": lambda: literal,
    "relative": lambda: relative,
    "scattered": lambda: scattered,
    "script function": lambda: torch.jit.script(literal),
    "script module": lambda: torch.jit.script(Strided()),
}


@pytest.mark.usefixtures("_slices")
@pytest.mark.parametrize("make", TRACED.values(), ids=TRACED)
def test_a_trace_from_the_device_is_right_there_and_on_the_cpu(device, make):
    seen = []

    def watch(module, args, result):
        seen.append(result)

    module, x = Around(make()).to(device), rand(4, 6)
    module.register_forward_hook(watch)
    traced, want, file = torch.jit.trace(module, x.to(device)), Around(make())(x), io.BytesIO()
    torch.testing.assert_close([seen[0], traced(x.to(device))], [want, want], check_device=False)
    torch.jit.save(traced, file)
    torch.testing.assert_close(torch.jit.load(io.BytesIO(file.getvalue()), "cpu")(x), want)


def test_a_traced_constant_may_be_a_slice(device):
    def program(x):
        part = x[1:]
        return torch.jit.trace(lambda y: literal(part) + y, x[0, :2])(x[1, :2])

    assert_same_as_cpu(device, program, rand(4, 6))


def test_functionalize_still_writes_through_a_view_of_a_slice(device):
    @torch.func.functionalize
    def write(part):
        literal(part).mul_(3)
        return part + 1

    assert_same_as_cpu(device, lambda x: write(x[1:]), rand(4, 6), **EXACT)


SCRIPTS = torch.jit.CompilationUnit("def t(x): return x.t_()\ndef move(x): return x.as_strided_([2, 3], [3, 1], 3)\n")
RESHAPES = {
    "script": SCRIPTS.t,
    "move": SCRIPTS.move,
    "torch.ops": aten.t_,
    "data": lambda x: setattr(x, "data", x.data.t()),
    "set_": lambda x: x.set_(x.detach().t()),
    "resize_": lambda x: x.resize_(9, 1),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("reshape", RESHAPES.values(), ids=RESHAPES)
def test_autograd_refuses_a_view_that_it_would_rebuild_elsewhere(device, reshape, dtype):
    base = torch.zeros(3, 3).to(device, dtype)
    row = base[1]
    with torch.inference_mode():
        reshape(base)
    base.add_(torch.ones_like(base).requires_grad_())
    with pytest.raises(RuntimeError, match="modified inplace"):
        row.sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_a_view_of_a_stand_in_can_be_swapped(device, dtype):
    def program(x):
        view, other = x.t(), x.new_zeros(3)
        torch.utils.swap_tensors(view, other)
        return view, other

    assert_same_as_cpu(device, program, rand(2, 3, dtype=dtype), **EXACT)


ARCHIVE = """
    import sys, torch
    from torch import Tensor

    @torch.jit.interface
    class Cutter:
        def cut(self, x: Tensor) -> Tensor:
            pass

    @torch.jit.script
    class Middle:
        def __init__(self):
            self.start = 5

        def cut(self, x: Tensor) -> Tensor:
            return x.as_strided([2], [1], self.start)

    def use(cutter: Cutter, x: Tensor):
        return cutter.cut(x)

    class Model(torch.nn.Module):
        def forward(self, x):
            return use(Middle(), x)

        @torch.jit.export
        def from_a_list(self, x):
            cutters: list[Cutter] = [Middle()]
            return cutters[0].cut(x)

    torch.jit.script(Model()).save(sys.argv[1])
"""


def test_a_loaded_class_behind_an_interface_is_translated_or_refused(device, tmp_path):
    saved = python(script(tmp_path, ARCHIVE), tmp_path / "model.pt")  # This process must not know the classes.
    assert saved.returncode == 0, saved.stderr
    model, x = torch.jit.load(tmp_path / "model.pt"), rand(12)
    assert_same_as_cpu(device, lambda x: model(x[4:]), x, **EXACT)
    assert torch.equal(model.from_a_list(x[4:]), x[5:7])
    with pytest.raises(autoshim.AutoshimError, match="through an interface"):
        model.from_a_list(x.to(device)[4:])
