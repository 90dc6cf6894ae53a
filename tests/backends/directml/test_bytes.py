"""Shifts, masks and casts of small integers are exact, and cheap enough to unpack weights at each use."""

import operator

import fullsize
import pytest
import torch
from support import assert_same_as_cpu, device_traffic

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

EXACT = {"rtol": 0, "atol": 0}
OPERATORS = ["add", "sub", "mul", "and_", "or_", "xor", "lshift", "rshift"]
every_dtype = pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)


@every_dtype
@pytest.mark.parametrize("name", OPERATORS)
def test_every_pair_of_bytes_gives_the_cpus_result(device, name, dtype):
    function, in_place = getattr(operator, name), getattr(operator, f"i{name.rstrip('_')}")

    def program(x):
        with_numbers = [function(x, number) for number in (0, 1, 4, 6, 7, 8, 127, 128, 255, 300, -1, -8)]
        rank_5 = function(x.view(2, 2, 4, 1, 16).transpose(0, 2), x[:4].view(2, 1, 2, 1))
        scalars = function(x, x[3]), function(x, torch.tensor(3)), function(x[5], x[2]), function(3, x)
        return function(x[:, None], x), with_numbers, rank_5, scalars, in_place(x.clone()[1::2], 3)

    for _ in range(3):
        assert_same_as_cpu(device, program, torch.arange(256).to(dtype), **EXACT)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("name", ["and_", "or_", "xor", "lshift", "rshift"])
def test_words_are_masked_and_shifted_exactly(device, name, dtype):
    function, limits = getattr(operator, name), torch.iinfo(dtype)
    words = torch.randint(limits.min, limits.max, (40,), generator=torch.Generator().manual_seed(0), dtype=dtype)
    words[:4] = torch.tensor([limits.min, limits.max, -1, 0])

    def program(x, counts):
        numbers = 0, 1, 4, 14, 15, 16, 30, 31, 32, -1, limits.max - 2, limits.min + 1
        by_tensors = function(x[:, None], counts), function(x, counts[5].to(torch.uint8)), function(x, x.flip(0))
        return by_tensors, [function(x, number) for number in numbers], function(-77, counts)

    for _ in range(3):
        assert_same_as_cpu(device, program, words, torch.arange(-2, 35, dtype=dtype), **EXACT)


@every_dtype
def test_bytes_beside_other_operands_give_the_cpus_result(device, dtype):
    def program(x):
        scale, rank_6 = x[:16, None].half() / 7, x.view(2, 2, 2, 2, 4, 4).transpose(1, 4)
        promoted = (
            scale * x,
            x * scale.float(),
            scale * x.float(),
            scale * (x > 3),
            x * 0.5,
            x + x.short(),
            x - scale,
            (x > 3) * x,
            x & x.long(),
        )
        wide_out = torch.mul(x, x, out=torch.empty_like(x, dtype=torch.int32))
        return promoted, wide_out, x.add(x, alpha=3), x.sub(5, alpha=3), rank_6 * rank_6, rank_6 & 15, x[:0] - 1

    for _ in range(3):
        assert_same_as_cpu(device, program, torch.arange(256).to(dtype), **EXACT)


@every_dtype
def test_every_byte_is_converted_exactly(device, dtype):
    targets = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32)

    def program(x):
        return [(wide := x[1:].to(target), wide.to(dtype) if not wide.is_floating_point() else x) for target in targets]

    assert_same_as_cpu(device, program, torch.arange(256).to(dtype), **EXACT)


@pytest.mark.parametrize(
    ("dtype", "function"),
    [(torch.uint8, each) for each in (lambda x: x >> 4, lambda x: x << 2, lambda x: x & 15, lambda x: x - 8)]
    + [(torch.int32, each) for each in (lambda x: x << 8, lambda x: x & 15)],
)
def test_an_op_with_a_number_is_one_pass(device, dtype, function):
    x = torch.zeros(4096, dtype=dtype).to(device)
    function(x), function(x)
    with device_traffic() as spent:
        function(x)
    assert (spent["dispatches"], spent["host_to_device_copies"], spent["device_to_host_copies"]) == (1, 0, 0)
    assert spent["bytes_bound"] < 2.1 * x.nbytes


@pytest.mark.parametrize("name", ["q8", "q4", "nf4"])
def test_unpacked_weights_are_the_cpus(device, name, monkeypatch):
    def random_bytes(place, *shape, dtype=torch.float32):
        """Below 124, so that no scale is NaN."""
        values = torch.randint(0, 124, shape, generator=torch.Generator().manual_seed(0))
        if len(shape) == 2 and dtype == torch.uint8:
            values[:, 2:] *= 2
        return (values * 2 if shape == (2**16,) else values).to(dtype).to(place)

    monkeypatch.setattr(fullsize, "WEIGHTS", 2**17)
    monkeypatch.setattr(fullsize, "ones", random_bytes)
    build = getattr(fullsize, f"full_unpack_{name}")
    torch.testing.assert_close(build(device)().cpu(), build("cpu")(), **EXACT)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float16, torch.int64], ids=str)
def test_a_table_is_looked_up_from_either_end(device, dtype, index_dtype):
    def program(table, index):
        return table[index], table[:, 1][index.t()], table.t()[index[0, 0]], table.view(5, 1, 1, 1, 2)[index[None]]

    table = (torch.arange(10).view(5, 2) * (2**40 + 1) % (2**50 if dtype == torch.int64 else 7)).to(dtype)
    for _ in range(3):
        assert_same_as_cpu(device, program, table, torch.tensor([[-1, 0, 4], [-5, 2, -2]], dtype=index_dtype), **EXACT)
