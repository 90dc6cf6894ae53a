"""The measure's own rules, shown by functions that misbehave only after the CPU's answer has been taken."""

import dataclasses
import pickle

import pytest
import torch
from support import rand

from autoshim.diagnosis.probe.case import CPU, Case
from autoshim.diagnosis.probe.columns import MEASURE


def verdict(right, imitation, *args, **options):
    case = Case(right, args, {}, **options).solved()
    difference = case.judge(dataclasses.replace(case, function=imitation).run(CPU), CPU)
    return difference and difference.kind


@pytest.mark.parametrize(
    ("column", "allowed", "refused"),
    [("float32", 1e-3, 1.2e-3), ("float16", 0.06, 0.08), ("bfloat16", 0.24, 0.27), ("float64", 1e-9, 3e-9)],
)
def test_each_column_has_its_own_tolerance(column, allowed, refused):
    ones, tolerance = torch.ones(3, dtype=MEASURE[column].dtype), MEASURE[column].tolerance
    assert verdict(torch.clone, lambda x: x + allowed, ones, tolerance=tolerance) is None
    assert verdict(torch.clone, lambda x: x + refused, ones, tolerance=tolerance) == "value"


def test_a_kernel_that_ignores_strides_fails_only_the_strided_column():
    def ignoring(x):
        return x.as_strided(x.shape, (3, 1)).clone()

    assert verdict(torch.clone, ignoring, rand(2, 3)) is None
    assert verdict(torch.clone, ignoring, rand(2, 3), layout="strided") == "value"


def test_an_in_place_op_must_write_its_input():
    assert verdict(torch.neg_, torch.neg, rand(3), form="in-place") == "value"


def test_a_backward_that_suits_only_an_even_cotangent_fails():
    def evened(x):
        result = x.clone()
        result.register_hook(lambda gradient: gradient[:1].expand_as(gradient))
        return result

    assert verdict(torch.clone, evened, rand(3).requires_grad_(), form="backward") == "value"


def test_a_random_op_is_judged_by_all_but_its_values():
    assert verdict(torch.rand_like, torch.zeros_like, rand(3)) is None
    assert verdict(torch.rand_like, lambda x: x.double(), rand(3)) == "dtype"


def test_a_sample_that_the_cpu_refuses_is_no_sample():
    assert Case(torch.add, (rand(2), rand(3)), {}).solved() is None


def test_a_packed_case_keeps_values_dtypes_and_strides():
    tensors = rand(2, 3, dtype=torch.bfloat16).t(), rand(2, dtype=torch.complex64).conj(), rand(0, 2), rand() > 0
    unpacked = pickle.loads(Case(torch.clone, tensors, {}).pack()).args
    torch.testing.assert_close(unpacked, tensors, rtol=0, atol=0, check_stride=True)
