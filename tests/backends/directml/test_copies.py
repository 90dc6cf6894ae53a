import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, device_traffic, python, rand, script, with_gradients

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

EXACT = {"rtol": 0, "atol": 0}
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
]


def full_width(shape, dtype, seed=0):
    """Values that use every bit of their dtype."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)
    values = torch.randint(-(2**62), 2**62, shape, generator=generator)
    return values > 0 if dtype == torch.bool else values.to(dtype)


def random_layout(rng, shape):
    """The shape of a base, and a function that takes a view of `shape` from it, permuted, offset and with gaps."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.6 else list(range(len(shape)))
    cuts = [rng.choice([(0, 1), (0, 1), (1, 1), (0, 2)]) if axis < 4 else (0, 1) for axis in range(len(shape))]
    base = [2, *(start + shape[axis] * step for axis, (start, step) in zip(order, cuts, strict=True))]
    index = (rng.randrange(2), *(slice(start, None, step) for start, step in cuts))
    return base, lambda tensor: tensor[index].permute([order.index(axis) for axis in range(len(shape))])


def check_random_copy(seed, device, dtype, from_dtype=None):
    rng = random.Random(seed)
    rank = seed % 10
    shape = [rng.choice([2, 3] if rank < 4 else [1, 2, 2, 2]) for _ in range(rank)]
    if rank and rng.random() < 0.1:
        shape[rng.randrange(rank)] = 0
    broadcast = [rng.choice([1, length]) for length in shape][rng.randint(0, rank) :]
    (to_base, to_view), (from_base, from_view) = (
        random_layout(rng, s) for s in (shape, rng.choice([shape, broadcast]))
    )
    to_place, from_place = rng.choice([(device, device), (device, device), (device, "cpu"), ("cpu", device)])
    want, source = full_width(to_base, dtype), full_width(from_base, from_dtype or dtype, seed=1)
    got = want.to(to_place, copy=True)
    destination = to_view(got)

    to_view(want).copy_(from_view(source))
    with device_traffic() as spent:
        destination.copy_(from_view(source.to(from_place)))
    assert to_place == "cpu" or spent["device_to_host_copies"] == 0
    torch.testing.assert_close((got.cpu(), destination.cpu()), (want, to_view(want)), **EXACT, msg=f"seed {seed}")


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64, torch.float64], ids=str)
def test_copies_are_exact_for_any_strides_rank_and_direction(device, dtype):
    for seed in range(30):
        check_random_copy(seed, device, dtype)


def test_a_copy_converts_between_any_layouts(device):
    for seed in range(10):
        check_random_copy(seed, device, torch.int64, from_dtype=torch.bool)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_conversions_are_those_of_the_cpu_and_stay_on_the_device(device, source):
    integers = torch.tensor([0, 1, -1, 128, -129, 2051, 70000, 2**24 + 1, 2**31 + 5, 2**32, 2**53 + 1])
    fractions = [0, -0.0, 0.5, 1.7, 100.9, 127, 1 + 3 * 2**-11, 1 + 2**-24 + 2**-30, 1e-50, 2, 3]
    values = (torch.tensor(fractions, dtype=torch.float64) if source.is_floating_point else integers).to(source)
    with device_traffic() as spent:
        converted = [values.to(device).to(target) for target in DTYPES]
    assert spent["device_to_host_copies"] == 0
    torch.testing.assert_close([x.cpu() for x in converted], [values.to(target) for target in DTYPES], **EXACT)


@pytest.mark.parametrize(("dtype", "value"), [(torch.int64, 2**55 + 1), (torch.float64, 0.1), (torch.bool, True)])
def test_a_fill_writes_its_view_exactly_and_nothing_else(device, dtype, value):
    def program(x):
        x[0, 0] = value
        x[1, 1:].fill_(value)
        x[2:, 0].fill_(x[3, 3])
        x[3, 1:2].expand(3).fill_(value)
        x[2, 2:].zero_()
        return x.clone().zero_(), x.t().contiguous()

    x = full_width((4, 4), dtype)
    assert_same_as_cpu(device, program, x, **EXACT)
    with device_traffic() as spent:
        program(x.to(device))
    assert spent["device_to_host_copies"] == 0


def test_reading_a_small_view_does_not_read_its_base(device):
    x = rand(100, 100).to(device)
    with device_traffic() as spent:
        x[0, 0].item(), x[:, 1].cpu()
    assert spent["device_to_host_bytes"] == 4 + 400


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.copy_(x[:, :2]), "must match the size"),
        (lambda x: x[0].copy_(x), "doesn't match the broadcast shape"),
        (lambda x: x[:1].expand(3, 4).copy_(x), "single memory location"),
        (lambda x: x.fill_(x[0]), "0-dimension"),
        (lambda x: x.to(torch.uint8).fill_(300), "without overflow"),
        (lambda x: torch.add(x, x, out=x.long()), "can't be cast"),
        (lambda x: torch.add(x, x, out=x.cpu()), "same device"),
        (lambda x: x.cpu().add_(x), "same device"),
        (lambda x: torch.add(x.clone().requires_grad_(), x, out=x), "automatic differentiation"),
    ],
)
def test_a_mistaken_write_raises_and_changes_nothing(device, mistake, message):
    x = rand(3, 4).to(device)
    with pytest.raises(RuntimeError, match=message):
        mistake(x)
    assert torch.equal(x.cpu(), rand(3, 4))


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_out_arguments_are_resized_converted_and_written_through(device, in_inference_mode):
    @torch.inference_mode(in_inference_mode)
    def program(x):
        values, indices = x.new_zeros(2, 3), x.new_zeros(2, 3, dtype=torch.int64)
        torch.max(x, 1, out=(values[1], indices[1]))
        best = torch.topk(x, 2, out=(x.new_empty(0), indices.new_empty(0)))
        best += torch.sort(x, out=(x.new_empty(0), indices.new_empty(0)))
        best += torch.min(x + 1, 0, out=(x[1], best[1][:0]))
        grown = torch.add(x, 1, out=x.new_empty(0)), torch.mm(x, x.t(), out=x.new_empty(5))
        return values, indices, *best, grown, torch.gt(x, 0, out=torch.empty_like(x))

    assert_same_as_cpu(device, program, rand(3, 4))


SCRIPTED = torch.jit.CompilationUnit("def sort(x, v, i): return torch.sort(x, 1, values=v, indices=i)\n")
SELECTIONS = {
    "a reference": lambda x, v, i, largest=torch.max: largest(x, 1, out=(v, i)),
    "TorchScript": SCRIPTED.sort,
    "aten.sort": lambda x, v, i: torch.ops.aten.sort(x, stable=True, values=v, indices=i),
    "aten.min": lambda x, v, i: torch.ops.aten.min(x, 1, min=v, min_indices=i),
    "aten.topk": lambda x, v, i: torch.ops.aten.topk(x, 2, values=v, indices=i),
}


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("shape", [(0,), (3,), (3, 4), (5, 5)])
@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_values_and_indices_reach_out_from_any_caller_in_inference_mode(device, select, shape):
    @torch.inference_mode()
    def program(x):
        outs = x.new_zeros(shape), x.new_zeros(shape, dtype=torch.int64)
        return *select(x, *outs), outs

    assert_same_as_cpu(device, program, rand(3, 4).put_(torch.tensor(5), torch.tensor(torch.nan)))
    assert_same_as_cpu(device, program, (rand(3, 4) * 1000).int())


@pytest.mark.parametrize("activation", [torch.relu, torch.tanh, F.gelu, F.hardtanh, torch.sinc])
def test_results_are_right_where_they_take_a_transposed_layout(device, activation):
    def program(x):
        (gradient,) = torch.autograd.grad(result := activation(x.t()), x, x.detach().t() * 2)
        return result, gradient

    assert_same_as_cpu(device, program, rand(3, 4).requires_grad_(), rtol=1e-3, atol=1e-4)


def test_float64_is_copied_on_a_device_that_cannot_compute_with_it(tmp_path):
    program = """
        import autoshim, torch, torch_directml
        autoshim.enable(builtin=False)
        backend = autoshim.backends.discovery.loaded()
        x = backend.to_device(torch.zeros(2, 2, dtype=torch.float64), torch_directml.device())
        column = x[1:, 1]
        backend.write(column, torch.tensor([0.1], dtype=torch.float64))
        print(backend.to_host(x)[0].tolist(), backend.to_host(column)[0].tolist())
    """
    finished = python(script(tmp_path, program), env={"SOFTDML_FP64": "0"})
    assert finished.stdout == "[[0.0, 0.0], [0.0, 0.1]] [0.1]\n", finished.stderr


class TestWithNoPatch:
    @pytest.fixture(autouse=True)
    def _bare(self, enable):
        enable(builtin=False)

    def test_a_hook_loses_no_result_of_a_kernel_that_replaces_its_output(self, device):
        def program(x):
            labels = torch.arange(3, device=x.device)
            return x.clone().masked_fill_(x > 0, 1), x[x > 0], x.sum(0), *x.max(1), F.nll_loss(x, labels)

        assert_same_as_cpu(device, program, rand(3, 4))
        assert_same_as_cpu(device, with_gradients(lambda x: x.max(1).values.sum()), rand(3, 4).requires_grad_())

    @pytest.mark.parametrize("index", [(1,), (slice(None), 1), (0, 0), (slice(None), slice(0, 2))], ids=str)
    def test_the_routes_copy_exactly(self, backend, device, index):
        want = full_width((3, 4), torch.int64)
        got, values = backend.to_device(want, device), full_width(want[index].shape, torch.int64, seed=1)
        view = got[index]
        backend.write(view, values)
        want[index] = values
        with device_traffic() as spent:
            copy, crossed = backend.to_host(view)
        assert torch.equal(copy, values)
        assert crossed == spent["device_to_host_bytes"]
        assert torch.equal(got.cpu(), want)


def test_a_tensor_names_its_adapter_even_if_the_program_did_not(device):
    x = rand(3).to(device)
    made = x.new(2), torch.ones(2, device=device.type), torch.eye(2, device=device.type), x.bfloat16().new(2)
    assert {tensor.device for tensor in made} == {device}


@pytest.mark.parametrize("function", [torch.diag, torch.nanmean, lambda x, out: torch.matmul(x[None], x[0], out=out)])
def test_out_works_where_pytorchs_own_kernel_needs_a_storage(function, device):
    assert_same_as_cpu(device, lambda x: function(x, out=x.new_empty(0)), rand(3, 3))
