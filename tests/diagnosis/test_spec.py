"""A call can be written down without its data, and made again."""

import pytest
import torch

from autoshim import ops
from autoshim.diagnosis.crash import reproducer
from autoshim.diagnosis.isolation import spec
from autoshim.diagnosis.isolation.spec import CallSpec

SECRET = 123456.0
MATRIX = torch.full((3, 4), SECRET)

CALLS = [
    ("sum.dim_IntList", (MATRIX.T[1:], [-1]), {"dtype": torch.float64}),
    ("cat", ([MATRIX.half(), MATRIX[:1].half().expand(2, 4)],), {}),
    ("index.Tensor", (MATRIX, [None, torch.tensor([3, 1])]), {}),
    ("add.out", (MATRIX, 2j), {"alpha": 3, "out": torch.empty(3, 4, dtype=torch.complex64)}),
    ("clamp", (MATRIX[:0], float("-inf"), 1.5), {}),
    ("remainder.Tensor", (MATRIX.long(), 2), {}),
    ("gelu", (MATRIX[0, 0],), {"approximate": "tanh"}),
    ("logical_not", (MATRIX > 0,), {}),
    ("zeros", ([2, 3],), {"layout": torch.strided, "device": torch.device("cpu")}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_a_call_survives_json_and_is_rebuilt_in_the_same_layout(name, args, kwargs):
    op = ops.get(name)
    described = CallSpec.of(op, args, kwargs)
    assert spec.loads(spec.dumps(described)) == described
    assert CallSpec.of(op, *described.build(torch.device("cpu"))) == described


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS)
def test_the_script_for_a_bug_report_makes_the_same_call_without_the_data(name, args, kwargs, backend):
    op = ops.get(name)
    source = reproducer.script(CallSpec.of(op, args, kwargs), backend.name)
    assert "123456" not in source and "autoshim" not in source
    *setup, last = source.splitlines()
    variables = {}
    exec("\n".join(setup), variables)
    result, expected = eval(last, variables), op(*args, **kwargs)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
