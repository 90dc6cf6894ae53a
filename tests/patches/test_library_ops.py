"""Other libraries' ops and tensor subclasses work on the device as they do on the CPU."""

import ctypes
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, rand, routes, with_gradients
from torch import Tensor, nn

import autoshim

NO_DERIVATIVE = "an autograd kernel was not registered"
DTYPES = [torch.float32, torch.bfloat16, torch.float64]
_numbers = itertools.count()

pytestmark = pytest.mark.filterwarnings(f"ignore:.*{NO_DERIVATIVE}")


def new_name():
    return f"other_library::op{next(_numbers)}"


def find(name):
    return getattr(torch.ops.other_library, name.partition("::")[2])


def define(schema="(Tensor x) -> Tensor", **kernels):
    name = new_name()
    torch.library.define(name, schema)
    for device_type, kernel in kernels.items():
        torch.library.impl(name, device_type, kernel)
    return find(name)


def custom_op(function, **options):
    return torch.library.custom_op(new_name(), **{"mutates_args": (), **options})(function)


EARLY = define(cpu=lambda x: x * 3)  # Before any `enable()`.


@pytest.fixture(scope="module", autouse=True)
def as_cuda(out_of_tree):
    with autoshim.enable(as_cuda=True, report=False):
        yield


CUDA = torch.device("cuda")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device_types", [None, "cpu", ("cpu", "cuda")])
def test_a_custom_op_sees_the_programs_dtypes_forward_and_backward(dtype, device_types):
    seen = set()

    def square_and_sum(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        seen.add((x.dtype, x.device.type))
        return x * x, x + y

    def save(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    op = custom_op(square_and_sum, device_types=device_types)
    op.register_autograd(lambda ctx, a, b: (2 * ctx.saved_tensors[0] * a + b, b), setup_context=save)
    x, y = (rand(4, dtype=dtype, seed=seed).requires_grad_() for seed in range(2))
    for _ in range(3):
        assert_same_as_cpu(CUDA, with_gradients(lambda x, y: torch.stack(op(x, y))), x, y)
    with torch.inference_mode():
        assert_same_as_cpu(CUDA, op, x.detach(), y.detach())
    assert seen == {(dtype, "cpu"), (dtype, "cpu" if device_types == "cpu" else "cuda")}


def test_a_custom_op_may_return_empty_tensors_but_not_its_input():
    def halves(x: Tensor) -> tuple[Tensor, Tensor]:
        return x * 2, x * 3

    def same(x: Tensor) -> Tensor:
        return x.view(-1)

    assert_same_as_cpu(CUDA, custom_op(halves), rand(0, 2))
    with pytest.raises(RuntimeError, match="may not alias"):
        custom_op(same)(rand(2, 2).cuda())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("device_types", [None, "cpu"])
def test_a_custom_op_writes_through_a_view(dtype, device_types):
    def double(x: Tensor) -> None:
        x.mul_(2)

    op = custom_op(double, mutates_args={"x"}, device_types=device_types)
    assert_same_as_cpu(CUDA, lambda x: op(x[1:, 1]) or x, rand(3, 2, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", [["default"], ["cpu"], ["cpu", "cuda"]], ids="+".join)
def test_an_op_with_no_derivative_is_differentiated_through_its_kernel(dtype, kernels):
    op = define(**dict.fromkeys(kernels, lambda x: x * x))
    with pytest.warns(UserWarning, match=NO_DERIVATIVE):
        assert_same_as_cpu(CUDA, with_gradients(op), rand(4, dtype=dtype).requires_grad_())


def test_a_gradient_that_a_kernel_cuts_off_is_warned_of():
    result = define(default=lambda x: x.detach() * 2)(rand(4).cuda().requires_grad_())
    with pytest.warns(UserWarning, match=NO_DERIVATIVE):
        result.sum().backward()


def test_the_default_kernel_comes_before_cudas_and_that_before_the_cpus():
    kernels = {"default": lambda x: x + 1, "cuda": lambda x: x + 2, "cpu": lambda x: x + 3}
    name, x = new_name(), torch.zeros(1, device="cuda")
    torch.library.define(name, "(Tensor x) -> Tensor")
    with pytest.raises(autoshim.AutoshimError, match="no default kernel, nor one for the CPU"):
        find(name)(x)
    results = []
    for device_type in reversed(kernels):  # Each is added after the op was called.
        torch.library.impl(name, device_type, kernels[device_type])
        with autoshim.profile() as profile:
            results.append((find(name)(x).item(), list(routes(profile).values()).count("cpu")))
    assert results == [(3, 1), (2, 0), (1, 0)]


def test_a_library_may_add_its_own_kernel_for_the_backend_later(backend):
    op = define(cpu=lambda x: x + 1)
    x = torch.zeros(1, device="cuda")
    assert op(x).item() == 1
    torch.library.impl(op.default.name(), backend.key, lambda x: x + 2)
    assert op(x).item() == 2


def test_without_as_cuda_the_cpu_kernel_is_reported_and_strict_refuses_it(enable, device):
    op = define(cpu=lambda x: x * 3, cuda=lambda x: x * 4)
    enable()
    with autoshim.profile() as profile:
        for each in (op, EARLY):
            assert_same_as_cpu(device, each, rand(4))
    assert {(row.op, row.route) for row in profile.report.rows} == {(x.default.name(), "cpu") for x in (op, EARLY)}
    enable(strict=True)
    with pytest.raises(autoshim.StrictError, match="other_library::op"):
        op(rand(4).to(device))


def test_a_write_that_the_schema_leaves_out_is_not_lost():
    op = define("(Tensor x, Tensor into) -> int", cpu=lambda x, into: into.copy_(x).numel())
    x = torch.tensor([torch.nan])
    assert_same_as_cpu(CUDA, lambda x, into: into * op(x.expand(3), into[1:]), x, rand(4))


def test_a_cuda_kernel_that_launches_compiled_code_gives_way_to_the_cpus():
    addresses = []

    def launch(state):
        state.add_(1)
        addresses.append(ctypes.c_void_p(state.data_ptr()))

    schema = "(Tensor(a!) state) -> ()"
    op, state = (
        define(schema, cuda=launch, cpu=lambda state: state.add_(1).mul_(2).numel() and None),
        torch.ones(2).cuda(),
    )
    with autoshim.profile() as profile:
        op(state), op(state)
    assert state.tolist() == [10, 10] and routes(profile)[op.__name__] == "cpu"
    with pytest.raises(autoshim.AutoshimError, match=r"other_library::op.* needs a real NVIDIA GPU"):
        define(schema, cuda=launch)(state)
    assert not addresses and state.data_ptr()


def test_a_scripted_module_reaches_a_compiled_op_that_python_never_looked_up():
    graph = torch.jit.CompilationUnit("def f(x):\n  return torch.ops.quantized.embedding_bag_byte_prepack(x)\n").f
    file = io.BytesIO()
    torch.jit.save(graph, file)
    file.seek(0)
    assert_same_as_cpu(CUDA, torch.jit.load(file), rand(2, 4))


def test_an_op_may_be_defined_again():
    def first(x: Tensor) -> Tensor:
        return x + 1

    def second(x: Tensor, step: int) -> Tensor:
        return x + step

    name, x = new_name(), torch.zeros(1, dtype=torch.bfloat16, device="cuda")
    assert torch.library.custom_op(name, first, mutates_args=(), device_types="cpu")(x).item() == 1
    assert torch.library.custom_op(name, second, mutates_args=(), device_types="cpu")(x, 5).item() == 5


class Packed(Tensor):
    """As ComfyUI-GGUF's tensors, it claims its unpacked shape, and its methods do not do what Tensor's do."""

    shape = property(lambda self: torch.Size([2, 16]))

    def clone(self, *args, **kwargs):
        return self

    def to(self, *args, **kwargs):
        raise AssertionError("PyTorch's own ops call no method of a subclass")

    cpu = view = new_empty = to


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Tensor.to(Tensor.to(x, "cpu"), x.device),
        lambda x: Tensor.to(x[1], "cpu").to(x.device),
        lambda x: Tensor.to(x, torch.int32),
        lambda x: torch.cat([x >> 4, x & 15]),
        lambda x: torch.flip(x, [1]),
        lambda x: torch.cummax(x, 1).values,
        lambda x: x.add_(1)[:, 2:].mul_(2),
        lambda x: torch.add(torch.ones(2, 9, dtype=x.dtype, device=x.device), 2, out=x),
        lambda x: x.t_().unsqueeze_(0) + 1,
        lambda x: torch.stack(torch.split(x, 3, 1)),
    ],
)
def test_a_subclass_that_overrides_shape_and_methods_computes_as_on_the_cpu(function):
    class Unconverted(Packed):
        __torch_function__ = torch._C._disabled_torch_function_impl

    raw = torch.arange(18, dtype=torch.uint8).view(2, 9) * 7
    assert_same_as_cpu(CUDA, lambda x: function(Tensor._make_subclass(Unconverted, x)).as_subclass(Tensor), raw)


def test_a_parameter_subclass_that_overrides_methods_trains():
    class Quantizing(nn.Parameter):
        to = cpu = view = reshape = Packed.to

    def step(x):
        weight = Quantizing(x)
        (F.linear(x, weight).digamma() + weight[1:].sum() + torch.reshape(weight, [-1]).amax()).sum().backward()
        torch.optim.SGD([weight], lr=0.01).step()
        return weight.data, weight.grad

    assert_same_as_cpu(CUDA, step, rand(3, 3) + 2)


class Boxed(Tensor):
    def __new__(cls, inner):
        self = Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Boxed(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(each.inner if isinstance(each, Boxed) else each for each in args), **kwargs or {})
        return Boxed(result) if func.__name__ in ("detach.default", "_to_copy.default") else result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrapper_subclass_is_a_weight_that_moves_with_its_module(dtype):
    layer, x = nn.Linear(4, 3, bias=False), rand(2, 4, dtype=dtype)
    layer.weight = nn.Parameter(Boxed(rand(3, 4, dtype=dtype)), requires_grad=False)
    want = F.linear(x, rand(3, 4, dtype=dtype))
    torch.testing.assert_close(layer.cuda()(x.cuda()).cpu(), want)
    assert layer.weight.is_cuda and layer.weight.inner.is_cuda
    torch.testing.assert_close(layer.cpu()(x), want)


@pytest.mark.parametrize("place", ["cuda", "cpu"])
def test_an_autocast_rule_casts_the_inputs_and_switches_autocast_off(enable, place):
    enable(as_cuda=True, backports=True)

    def squared(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    op = custom_op(squared)
    op.register_autocast(place, torch.float32)
    x = rand(2, 2).half()
    with torch.autocast(place, torch.float16):
        got = op(x.to(place))
    torch.testing.assert_close(got.cpu(), x.float() @ x.float())
    assert op(x.to(place)).dtype == torch.float16


def test_a_factorys_device_argument_chooses_its_kernel(enable):
    enable(as_cuda=True, backports=True)

    def counted(count: int, device: torch.device) -> Tensor:
        return torch.arange(count, device=device)

    op = custom_op(counted, device_types="cuda")
    with pytest.raises(RuntimeError, match=r"does not have a kernel|has no kernel"):
        op(2, torch.device("cpu"))
    op.register_kernel("cpu")(lambda count, device: torch.ones(count))
    result = op(2, torch.device("cuda"))
    assert result.is_cuda and result.tolist() == [0, 1] and op(2, torch.device("cpu")).tolist() == [1, 1]


def test_opcheck_compares_a_schema_with_what_the_op_writes():
    def doubled(x: torch.Tensor) -> None:
        x.mul_(2)

    def check(mutates_args):
        op = custom_op(doubled, mutates_args=mutates_args)
        return torch.library.opcheck(op, (rand(2).cuda(),), test_utils="test_schema")

    assert check(["x"]) == {"test_schema": "SUCCESS"}
    with pytest.raises(Exception, match="x is not defined as mutable but was mutated"):
        check([])
