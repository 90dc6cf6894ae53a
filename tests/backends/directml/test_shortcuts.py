"""The hooks that a program is spared: those of a repeated call, and those on views until it needs them."""

import concurrent.futures
import threading
import weakref

import pytest
import torch
from support import assert_same_as_cpu, device_traffic, python, rand, script, with_gradients
from torch.nn import functional

import autoshim
from autoshim._torch import dispatch
from autoshim.backends.directml import aliasing, existing_views, queue
from benchmarks import overhead

pytestmark = pytest.mark.directml

aten = torch.ops.aten


@pytest.fixture
def hooks_passed(enable, monkeypatch):
    """Enables the shim as in a new process. The list gets the name of each hook that a call passes."""
    passed, register = [], dispatch.register

    def register_counting(library, name, kernel, key):
        register(library, name, lambda *args, **kwargs: (passed.append(name), kernel(*args, **kwargs))[1], key)

    monkeypatch.setattr(dispatch, "register", register_counting)
    monkeypatch.setattr(aliasing, "anchors", weakref.WeakValueDictionary())
    with monkeypatch.context() as patch:
        patch.setattr(existing_views, "live_tensors", list)  # Earlier tests may have left slices alive.
        enable()
    return passed


def views_are_hooked():
    return dispatch.has_kernel("aten::_reshape_alias", dispatch.BACKEND_SELECT)


def test_a_steady_step_passes_one_hook_for_each_op_that_computes(hooks_passed, device):
    step = overhead.trainer(device, "mse_loss", torch.nn.Sigmoid)
    for _ in range(5):
        step()
    hooks_passed.clear()
    with autoshim.profile() as profile:
        step()
    # `linear` has a hook for recording, and SGD's four updates each launch two kernels.
    assert len([name for name in hooks_passed if name != "aten::linear"]) == 16, hooks_passed
    assert profile.report.device_calls == 20


def test_a_step_on_the_cpu_passes_no_hook(hooks_passed):
    steps = [overhead.trainer(torch.device("cpu"), loss) for loss in ("cross_entropy", "mse_loss")]
    hooks_passed.clear()
    for step in steps:
        step()
    assert hooks_passed == []


REPEATED = {
    "product": lambda x, y: x @ y.t(),
    "number": lambda x, y: x * 3 + 0.5,
    "broadcast": lambda x, y: x.sum(0) - y,
    "keywords": lambda x, y: torch.addmm(x[:, :2].clone(), x, y.t(), beta=2) + torch.addmm(x[:, :2], x, y.t(), alpha=2),
    "negative dim": lambda x, y: torch.cat([x, y], -1).softmax(-1).cumsum(-1).sum(-2),
    "transposed": lambda x, y: x.t().tanh(),
    "reduction that resizes": lambda x, y: functional.mse_loss(x, y),
    "kernel that rebinds": lambda x, y: x.gather(1, (y > 0).long()).cumsum(1),
    "integers": lambda x, y: x * ((y * 9).long() % 2 + 1),
    "relu": lambda x, y: x.relu() + x.t().relu().t() + x.view(1, 1, 1, 2, 3).relu() + x.half().relu(),
}


@pytest.mark.parametrize("function", REPEATED.values(), ids=REPEATED)
def test_each_repetition_gives_the_cpus_values_and_gradients(hooks_passed, device, function):
    reroutes = []
    for seed in range(4):
        x, y = rand(2, 3, seed=seed).requires_grad_(), rand(2, 3, seed=9 + seed)
        with autoshim.profile() as profile:
            assert_same_as_cpu(device, with_gradients(function), x, y)
        reroutes.append({(row.op, row.route, row.calls) for row in profile.report.rows})
    assert reroutes[1:] == reroutes[:-1]


LINEARS = {
    "plain": lambda x, w, b: functional.linear(x, w, b),
    "no bias": lambda x, w, b: functional.linear(x[:1], w),
    "one item": lambda x, w, b: functional.linear(x[:1], w, b),
    "a batch of long items": lambda x, w, b: functional.linear(x.repeat(1, 22, 1), w, b),
    "windows": lambda x, w, b: functional.linear(x[1], w[1:], b[1:]),
    "transposed": lambda x, w, b: functional.linear(x.transpose(0, 1), w, b),
    "a vector": lambda x, w, b: functional.linear(x[0, 0], w, b),
    "one row": lambda x, w, b: functional.linear(x[:1, :1], w, b),
    "one column": lambda x, w, b: functional.linear(x[0], w[:1], b[:1]),
    "rank 4": lambda x, w, b: functional.linear(x.view(2, 1, 3, 4), w, b),
    "negative bit": lambda x, w, b: functional.linear(torch.complex(x.float(), x.float()).conj().imag, w.float()),
    "written afterwards": lambda x, w, b: functional.linear(x[0], w, b).view(-1)[1:].mul_(2),
    "special values": lambda x, w, b: functional.linear(x[0], w, b / torch.tensor([0, 1, 0, 1, 1], device=x.device)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-5), (torch.float16, 4e-3)])
@pytest.mark.parametrize("function", LINEARS.values(), ids=LINEARS)
def test_linear_without_gradients_gives_the_cpus_values(hooks_passed, device, function, dtype, atol, mode):
    for seed in range(3):
        inputs = [rand(*shape, dtype=dtype, seed=seed) for shape in ((2, 3, 4), (5, 4), (5,))]
        with autoshim.profile() as profile:
            assert_same_as_cpu(device, mode()(function), *inputs, atol=atol, rtol=atol)
        assert profile.report.cpu_calls == 0


def test_linear_without_gradients_passes_one_hook(hooks_passed, device):
    layer, x = torch.nn.Linear(4, 5).to(device), rand(2, 64, 4).to(device)
    x[1], hooks_passed.clear()
    with torch.no_grad():
        layer(x)
    assert hooks_passed == ["aten::linear"]


def test_a_rule_on_a_product_applies_to_linear(enable, device):
    enable('rule = [{ op = "addmm", route = "error", reason = "Forced." }]')
    with torch.no_grad(), pytest.raises(autoshim.AutoshimError, match="Forced"):
        torch.nn.Linear(4, 5).to(device)(rand(3, 4).to(device))


RESHAPING_INSIDE = {
    "batch_norm": lambda x, rows: functional.batch_norm(x, rows[0], rows[1].abs(), rows[2], rows[3]),
    "mean": lambda x, rows: x.mean(-1, keepdim=True),
    "sum": lambda x, rows: x.sum(1, keepdim=True),
    "norm": lambda x, rows: torch.linalg.vector_norm(x, 2, 0, keepdim=True),
}


@pytest.mark.parametrize("function", RESHAPING_INSIDE.values(), ids=RESHAPING_INSIDE)
def test_a_kernels_own_reshapes_pass_a_hook_only_for_a_window(hooks_passed, device, function):
    def on_windows_and_copies(x, rows):
        windows, copies = [x[1], rows.unbind()], [x[1].clone(), [row.clone() for row in rows]]
        return [(function(*copies), x.add_(1).sum(), rows.mul_(2).sum(), function(*windows)) for _ in range(6)]

    assert_same_as_cpu(device, on_windows_and_copies, rand(2, 2, 3, 4), rand(4, 3))
    x, rows = rand(2, 3, 4).to(device), [rand(3).to(device) for _ in range(4)]
    hooks_passed.clear()
    function(x, rows)
    assert views_are_hooked() and "aten::_reshape_alias" not in hooks_passed


@pytest.mark.parametrize("function", RESHAPING_INSIDE.values(), ids=RESHAPING_INSIDE)
def test_a_kernel_reshapes_tensors_from_either_side_of_inference_mode(hooks_passed, device, function):
    def across_the_modes(x, *rows):
        x.select(0, 1)  # From the first window on, views are hooked.
        with torch.inference_mode():
            inside = x.clone(), [row.clone() for row in rows]
            results = [function(*inputs) for inputs in [inside] * 6 + [(x, rows)] * 6]
        return results, [function(*inside) for _ in range(6)]

    assert_same_as_cpu(device, across_the_modes, rand(2, 3, 4), *(rand(3, seed=seed) for seed in range(4)))


def test_a_dropped_slice_adds_no_kernel_to_a_write(hooks_passed, device):
    x = rand(3, 4).to(device)
    x[1].cpu(), queue.wait(device)
    with device_traffic() as traffic:
        x.neg_()
    assert traffic["dispatches"] == 1


def test_repetitions_do_not_share_their_results(hooks_passed, device):
    assert_same_as_cpu(device, lambda x: [x.add_(1).exp() for _ in range(5)], rand(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_repeated_write_reaches_a_view_and_its_base(hooks_passed, device, dtype):
    def program(x, step):
        alone, seen = x[0].clone(), []
        for target in (alone, alone, alone, x[1], x[0], x[1], x[0]):
            row = x[1]
            target.add_(step)
            x.add_(x)
            seen.append(row.clone())
        return seen

    assert_same_as_cpu(device, program, (rand(2, 3) * 2**40).to(dtype), rand(3, dtype=dtype), rtol=0, atol=0)


def test_a_check_of_a_floats_value_is_not_skipped(hooks_passed, device):
    x = rand(3).to(device)
    for _ in range(3):
        aten.leaky_relu_backward(x, x, 0.5, True)
    with pytest.raises(RuntimeError, match="negative slope"):
        aten.leaky_relu_backward(x, x, -0.5, True)


def test_a_repetition_gets_a_stand_in_when_its_result_needs_one(hooks_passed, device):
    x = rand(3).to(device)
    for factor in (2.0, 2.0, 2.0, 1j, 1j, 1j, *[torch.tensor(2, dtype=torch.bfloat16)] * 3):
        torch.testing.assert_close((x * factor).cpu(), rand(3) * factor)


def test_a_repetition_that_runs_out_of_memory_says_so(tmp_path):
    source = """
        import autoshim, torch, torch_directml
        autoshim.enable()
        column = torch.ones(1000, 1, device=torch_directml.device())
        kept = []
        try:
            while True:
                kept.append(column * column.t())
        except RuntimeError as error:
            print(len(kept), repr(error))
    """
    count, error = python(script(tmp_path, source), env={"SOFTDML_MEMORY_MB": "300"}).stdout.split(maxsplit=1)
    assert int(count) > 2
    assert "aten::mul.Tensor(self=float32[1000, 1]" in error and "smaller batch" in error


FIRST_WINDOWS = {
    "select": lambda x: x[1],
    "slice": lambda x: x[:, 1:],
    "diagonal": lambda x: x.diagonal(1),
    "split": lambda x: x.split(1)[1],
    "split_with_sizes": lambda x: x.split([1, 2])[1],
    "unsafe_split_with_sizes": lambda x: x.unsafe_split_with_sizes([1, 2])[1],
    "unbind": lambda x: x.unbind()[2],
    "as_strided": lambda x: x.as_strided((2, 2), (4, 1), 5),
    "as_strided in torch.ops": lambda x: aten.as_strided(x, (2, 2), (4, 1), 5),
    "as_strided_": lambda x: aten.as_strided_(x.detach(), (2, 2), (4, 1), 5),
    "as_strided_scatter": lambda x: x.as_strided_scatter(x.new_ones(2), (2,), (1,), 5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", FIRST_WINDOWS.values(), ids=FIRST_WINDOWS)
def test_a_programs_first_view_with_an_offset_is_an_alias(hooks_passed, device, window, dtype):
    def program(x):
        assert not views_are_hooked()
        flat, view = x.view(-1), window(x)
        view.unsqueeze(0).mul_(2)
        flat.add_(1)
        return view

    assert_same_as_cpu(device, program, rand(3, 4, dtype=dtype))
    assert views_are_hooked()


def test_threads_may_make_their_first_views_together(hooks_passed, device):
    tensors, together = [rand(3, 4).to(device) for _ in range(4)], threading.Barrier(4)

    def row_of(tensor):
        together.wait()
        return tensor[1].view(2, 2)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        rows = list(threads.map(row_of, tensors))
    for tensor, row in zip(tensors, rows, strict=True):
        row.zero_()
        assert torch.equal(tensor.cpu(), rand(3, 4).index_fill(0, torch.tensor(1), 0))


def test_a_view_that_outlives_enable_is_served_by_the_next(hooks_passed, enable, device):
    x = rand(3, 4).to(device)
    row = x[1]
    enable()
    row.view(2, 2).zero_()
    assert torch.equal(x.cpu(), rand(3, 4).index_fill(0, torch.tensor(1), 0))


def test_the_first_view_may_come_under_inference_mode(hooks_passed, device):
    x = rand(3, 4).to(device)
    with torch.inference_mode():
        assert torch.equal(x.t().cpu(), rand(3, 4).t())


def test_a_rule_on_a_view_applies_from_the_start(enable, device, monkeypatch):
    monkeypatch.setattr(aliasing, "anchors", weakref.WeakValueDictionary())
    enable('rule = [{ op = "aten::view", route = "error", reason = "Forced." }]')
    with pytest.raises(autoshim.AutoshimError, match="Forced"):
        rand(4).to(device).view(2, 2)
