"""`as_strided_scatter` counts in its operand's storage, which a slice does not fill."""

import pytest
import torch
from support import assert_same_as_cpu, rand

pytestmark = pytest.mark.usefixtures("shimmed")

EXACT = {"rtol": 0, "atol": 0}
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("part", [lambda x: x[:, :2], lambda x: x.t(), lambda x: x[1].expand(4, 6), lambda x: x[2]])
@pytest.mark.parametrize("offset", [None, 0, 13])
def test_as_strided_scatter_writes_where_the_storage_has_it(device, part, offset, dtype):
    def program(x, source):
        return part(x).as_strided_scatter(source, [3], [2], offset)

    assert_same_as_cpu(device, program, rand(4, 6, dtype=dtype), rand(3, dtype=dtype), **EXACT)


@pytest.mark.parametrize(
    ("size", "stride", "message"), [([2, 2], [200, 200], "out of bounds"), ([4], [1], "expected src")]
)
def test_a_part_that_does_not_fit_raises(device, size, stride, message):
    x = rand(3, 2).to(device)
    for operand in x, x[1:]:
        with pytest.raises(RuntimeError, match=message):
            operand.as_strided_scatter(x[:2], size, stride)
