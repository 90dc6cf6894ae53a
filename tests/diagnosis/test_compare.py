import pytest
import torch

from autoshim.diagnosis.comparison.compare import compare, compare_call, is_random

aten = torch.ops.aten
t = torch.tensor


@pytest.mark.parametrize(
    ("actual", "expected", "kind"),
    [
        (t([1.0, 2.01]), t([1.0, 2.0]), "value"),
        (t([float("nan")]), t([1.0]), "value"),
        (t([float("inf")]), t([-float("inf")]), "value"),
        (t([2**53 + 1]), t([2**53]), "value"),
        (t([0.1]).double(), t([0.1], dtype=torch.float64), "value"),
        (t([1 + 1j]), t([1 - 1j]), "value"),
        (1.5, 1.6, "value"),
        (True, False, "value"),
        (t([True]), t([1.0]), "dtype"),
        (t([1.0]), t(1.0), "shape"),
        (None, t(1.0), "structure"),
        ((t(1.0),), (t(1.0), t(1.0)), "structure"),
        (1, 1.0, "structure"),
    ],
)
def test_each_kind_of_difference_is_named(actual, expected, kind):
    assert compare(actual, expected).kind == kind


def test_rounding_and_equal_nans_are_no_difference():
    assert compare([t([1.0005, float("nan")]), 2.0], (t([1.0, float("nan")]), 2.0000001)) is None
    assert compare(t([1.01]).half(), t([1.0]).half()) is None


def test_a_difference_says_where():
    found = compare((t(0), t([[1, 2], [9, 4]])), (t(0), t([[1, 2], [3, 4]])))
    assert str(found) == "wrong value: 9 where the CPU gives 3 at [1, 0], 1 of 4 differ in output 1"


def test_a_result_left_on_the_host_is_a_difference():
    assert compare(t(1), t(1), device=torch.device("meta")).kind == "device"


@pytest.mark.parametrize(
    ("op", "args", "good", "bad"),
    [
        (aten.argmax.default, (t([[1, 5], [5, 0]]),), t(2), t(0)),
        (aten.argmin.default, (t([[1, 1, 2]]), -1), t([1]), t([7])),
        (aten.max.dim, (t([5, 1, 5]), 0), (t(5), t(2)), (t(5), t(1))),
        (aten.sort.default, (t([2, 2, 1]),), (t([1, 2, 2]), t([2, 1, 0])), (t([1, 2, 2]), t([2, 0, 0]))),
        (aten.topk.default, (t([3, 1, 2]), 2, 0, True, False), (t([2, 3]), t([2, 0])), (t([1, 3]), t([1, 0]))),
        (
            aten.max_pool2d_with_indices.default,
            (t([[[1.0, 1.0], [0.0, 0.0]]]), [2, 2]),
            (t([[[1.0]]]), t([[[1]]])),
            (t([[[1.0]]]), t([[[2]]])),
        ),
    ],
)
def test_any_of_tied_indices_will_do_but_no_other(op, args, good, bad):
    assert compare_call(op, args, {}, good, op(*args)) is None
    assert compare_call(op, args, {}, bad, op(*args)).kind == "value"


def test_a_stable_sort_must_keep_ties_in_order():
    args, kwargs = (t([2, 2, 1]),), {"stable": True}
    assert compare_call(aten.sort.stable, args, kwargs, (t([1, 2, 2]), t([2, 1, 0])), aten.sort.stable(*args, **kwargs))


def test_random_ops_are_judged_without_values():
    assert compare_call(aten.rand.default, ([2],), {}, t([0.1, 0.2]), t([0.7, 0.9])) is None
    assert compare_call(aten.rand.default, ([2],), {}, t([0.1]), t([0.7, 0.9])).kind == "shape"
    assert not is_random(aten.native_dropout.default, (t([1.0]), 0.5, False), {})


def test_a_sum_that_cancels_may_round_differently():
    x = torch.randn(10_000, generator=torch.Generator().manual_seed(0)) * 100
    x = torch.cat([x, -x])
    assert compare_call(aten.sum.default, (x,), {}, t(0.01), t(-0.002)) is None
    assert compare_call(aten.sum.default, (x,), {}, t(1.0), t(-0.002))


def test_small_gradients_are_held_to_their_own_scale():
    x = t([1e-6, 2e-6])
    assert compare_call(aten.neg.default, (x,), {}, t([-1e-6, -1e-6]), -x)


def test_a_huge_mask_does_not_excuse_a_wrong_softmax():
    args = (t([0.0, 0.0, -3e38]), 0, False)
    assert compare_call(aten._softmax.default, args, {}, t([0.6, 0.4, 0.0]), aten._softmax(*args))
