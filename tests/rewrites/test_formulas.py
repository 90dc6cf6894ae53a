"""Every rewrite in the registry against the CPU's own kernel. One that declines a call fails, unless it may.

A formula does not depend on the device, so these run it on CPU tensors, where thousands of calls take seconds. The
conformance run and test_training.py show the rewrites at work on a backend.
"""

import pytest
import torch
from rewrites.calls import recorded
from support import assert_same_as_cpu, rand, with_gradients
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import autoshim
from autoshim import ops, rewrites
from autoshim._torch import opinfo
from autoshim.backends.base import Backend
from autoshim.backends.directml import DirectML
from autoshim.backends.dlprim import Dlprim
from autoshim.diagnosis.comparison.ties import ties_of
from autoshim.dispatch.implementations import Kind
from autoshim.errors import Unservable
from autoshim.ops import families
from autoshim.ops.call import Call
from autoshim.rewrites import decompositions
from autoshim.routing.routes import rewrite
from autoshim.routing.routes.cpu import run_on_host

CORRECTED = {"directml": DirectML, "dlprim": Dlprim}

#: These cannot run on CPU tensors. `test_bytes.py` tests the first, and `test_magnitudes.py` the other.
CALLING_THE_PLUGIN = ("directml/corrections/bytes.py", "directml/corrections/division.py")

# What these return after their first result is for their own backward, and differs between PyTorch's devices too.
PRIVATE_RESULTS = ("log_sigmoid_forward", "_embedding_bag", "_embedding_bag_forward_only", "_linalg_det")


def _first(call):
    return call.inputs[0]


def _has_floats(call):
    return _first(call).is_floating_point()


def _has_integers(call):
    return not _has_floats(call)


def _is_no_small_square(call):
    rows, columns = _first(call).shape[-2:]
    return rows != columns or rows > 16 or _first(call).dtype != torch.float32


def _is_plain_2d(call):
    return _first(call).dim() == 4 and not call.arguments["transposed"]


# The calls that a formula may decline, by its op's family. It must serve every other one that has elements.
MAY_DECLINE = {
    **dict.fromkeys(("avg_pool2d", "avg_pool3d", "hardtanh", "native_dropout_backward"), _has_integers),
    **dict.fromkeys(("max_pool2d_with_indices", "max_pool3d_with_indices"), _has_integers),
    **dict.fromkeys(("bmm", "ceil", "mm"), _has_floats),
    **dict.fromkeys(("convolution_overrideable", "convolution_backward_overrideable"), _is_plain_2d),
    **dict.fromkeys(("linalg_lu_factor_ex", "lu_unpack"), _is_no_small_square),
    "_embedding_bag_dense_backward": lambda call: call.arguments["scale_grad_by_freq"],
    "constant_pad_nd": lambda call: min(call.arguments["pad"]) < 0 and not run_on_host(call).numel(),
    "index_select": lambda call: call.is_complex and not _first(call).dim(),
    "multinomial": lambda call: call.arguments["replacement"] and call.arguments["num_samples"] > 1,
    "native_batch_norm": lambda call: not call.arguments["training"] or call.rank < 2,
}


def may_decline(call):
    is_outside_the_fault = call.backend.folder and not rewrites.find(call)  # A correction is as narrow as its fault.
    return is_outside_the_fault or call.has_empty_operand or MAY_DECLINE.get(call.op.family, lambda _: False)(call)


def by_rewrite(call):
    return call.apply(rewrite.plan(call, rewrites.find(call)))


def outcome(run, call):
    """A call's results, and its tensor arguments afterwards."""
    call = call.replace(**tree_map_only(torch.Tensor, torch.clone, call.arguments))
    torch.manual_seed(0)
    results = tree_leaves(run(call))[: 1 if call.op.family in PRIVATE_RESULTS else None]
    wanted = call.arguments.get("output_mask") or [True] * len(results)
    results = [result for result, is_wanted in zip(results, wanted, strict=True) if is_wanted and result is not None]
    if not call.op.written and call.op.family != "equal":
        memory = {tensor.untyped_storage().data_ptr() for tensor in call.inputs}
        assert not any(result.untyped_storage().data_ptr() in memory for result in results if result.numel()), call
    if results and (ties := ties_of(call.op.overload, (call.arguments.get("self"),), call.arguments)):
        results[-1] = ties.pick(results[-1])
    return results, call.inputs


def _is_on_the_cpu(name):
    """The others are tested on a backend, here and in test_library_calls.py."""
    return name.startswith("aten::") and name not in (*families.DEVICE_ONLY, "aten::histc")


def overloads_by_backend():
    """The general formulas, and then each backend's corrections."""
    for folder in ("", *CORRECTED):
        for name, formulas in sorted(rewrites.table(CORRECTED.get(folder, Backend)).items()):
            own = [each for each in formulas if (each.backend or "") == folder and each.kind != Kind.KERNEL]
            kinds = {each.kind == Kind.COMPLEX_FORMULA for each in own if each.source not in CALLING_THE_PLUGIN}
            if folder == "directml" and (op := ops.find(name)) and "enable_gqa" in op.defaults:
                continue  # DirectML's attention is written for torch 2.4's schema, the only one that it meets.
            for of_complex in sorted(kinds) if _is_on_the_cpu(name) and ops.find(name) else ():
                yield pytest.param(folder, name, of_complex, id=f"{folder}{'complex' * of_complex} {name}".strip())


@pytest.mark.parametrize(("folder", "name", "of_complex"), list(overloads_by_backend()))
def test_a_rewrite_gives_the_cpus_answer(folder, name, of_complex):
    assert_rewrites_as_the_cpu(folder, name, recorded()[name, of_complex])


def assert_rewrites_as_the_cpu(folder, name, calls):
    backend, served = Backend("cpu", "cpu", "CPU"), 0
    backend.folder = folder
    for args, kwargs in calls:
        call = Call(backend, ops.get(name), args, kwargs)
        if (got := rewritten(call)) is not None:
            served += 1
            assert_close(call, got, outcome(run_on_host, call), 1e-4)
            if not call.is_complex and any(tensor.dtype == torch.float32 for tensor in call.inputs):
                assert_right_in_float16(call)
    assert served


def rewritten(call):
    try:
        return outcome(by_rewrite, call)
    except Unservable as error:
        assert may_decline(call), f"{call} is declined ({error}), and MAY_DECLINE does not allow that"
        return None


def assert_close(call, got, want, tolerance):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=f"{call}: {{}}".format)


def converted(call, old, new):
    return call.replace(**tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, call.arguments))


def assert_right_in_float16(call):
    """To four units in the last place. The CPU's float16 kernels may round at each step, so its float32 counts too."""
    call = converted(call, torch.float32, torch.float16)
    if call.op.family == "hardswish_backward":  # At its kinks, the CPU's slope depends on the element's position.
        call = call.replace(self=call.arguments["self"].masked_fill(call.arguments["self"].abs() == 3, 2))
    try:
        want = outcome(run_on_host, call)
    except RuntimeError:  # The CPU has no such kernel for float16.
        return
    if (got := rewritten(call)) is None:
        return
    if call.op.family == "_weight_norm_interface":  # PyTorch's meta and CPU kernels disagree on the norms' dtype.
        got[0][1] = got[0][1].to(want[0][1].dtype)
    try:
        assert_close(call, got, want, 4e-3)
    except AssertionError:
        wide = outcome(run_on_host, converted(call, torch.float16, torch.float32))
        assert_close(call, got, tree_map(lambda exact, own: exact.to(own.dtype), wide, want), 4e-3)


@pytest.mark.parametrize("name", decompositions.ALLOWED)
def test_a_formula_of_pytorchs_calls_neither_a_prim_nor_its_own_op(name):
    op, called = ops.get(name), set()

    def record(overload, args, kwargs):
        called.add(overload.name())
        return overload(*args, **kwargs)

    for args, kwargs in recorded()[op.name, False]:
        call = Call(Backend("cpu", "cpu", "CPU"), op, args, kwargs)
        with opinfo.Watch(record):
            call.apply(rewrites.find(call)[0].kernel)
    assert called
    assert [each for each in called if each == op.name or not each.startswith("aten::")] == []


@pytest.mark.usefixtures("shimmed")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("cell", "gates"), [(torch.lstm_cell, 4), (torch.gru_cell, 3)])
def test_the_fused_cells_give_the_cpus_answer(cell, gates, bias, device):
    def step(x, state, *weights):
        return torch.stack(cell(x, (state, state * 2), *weights)) if gates == 4 else cell(x, state, *weights)

    shapes = [(2, 3), (2, 5), (gates * 5, 3), (gates * 5, 5)] + [(gates * 5,)] * 2 * bias
    inputs = [rand(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, with_gradients(step), *inputs)
    assert [row.route for row in profile.report.rows if row.op in families.DEVICE_ONLY] == ["rewrite"] * 2, (
        profile.report
    )
