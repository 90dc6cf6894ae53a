"""A slice stays a view of its base when autoshim is switched on or off."""

import pytest
import torch
from backends.directml import view_programs
from support import rand

import autoshim

pytestmark = pytest.mark.directml


def assert_equal(got, want):
    torch.testing.assert_close([each.detach().cpu() for each in got], [each.detach() for each in want], rtol=0, atol=0)


def test_slices_from_before_enable_share_every_later_write(device, enable):
    def views(x):
        row = x[1]
        return x, row, row[1:], row.view(2, 2), x[:, 2], x[2].detach()

    got, want = views(rand(3, 4).to(device)), views(rand(3, 4))
    enable()
    for tensors in (got, want):
        tensors[0][1, 1] = 5
        tensors[0].t().mul_(2)
        for number, tensor in enumerate(tensors):
            tensor.add_(number + 1)
    assert_equal(got, want)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_slices_outlive_disable_as_the_bare_backends_own(device, mode):
    def views(x):
        return x, x[1], x[:, 3:5], x[2:][1]  # The columns are a mirror.

    with mode():
        with autoshim.enable(report=False):
            got, want = views(rand(200, 256).to(device)), views(rand(200, 256))
        for number, (there, here) in enumerate(zip(got, want, strict=True)):
            there.mul_(number + 2), here.mul_(number + 2)
        assert_equal(got, want)
        with autoshim.enable(report=False):
            for tensors in (got, want):
                tensors[0][:4, 4] = 7
                tensors[2].neg_()
            assert_equal(got, want)


def test_the_switch_passes_over_slices_that_only_queued_work_holds(device, capfd):
    for _ in range(3):
        with autoshim.enable(report=False):
            x = rand(200, 200).to(device)
            total = sum((x @ x)[row] for row in range(1, 9))
    torch.testing.assert_close(total.cpu(), (x.cpu() @ x.cpu())[1:9].sum(0), rtol=1e-4, atol=1e-4)
    assert "Deallocating" not in capfd.readouterr().err


def test_slices_of_a_stand_in_outlive_disable(device):
    with autoshim.enable(report=False):
        got, want = ((x, x[1], x[:, 1]) for x in (rand(3, 4).to(device, torch.bfloat16), rand(3, 4).bfloat16()))
    for tensors in (got, want):
        tensors[0][1:].mul_(2)
        tensors[2].neg_()
    assert_equal(got, want)


@pytest.mark.parametrize("split", [lambda x: x.split(2), lambda x: x.chunk(2, 1), lambda x: x.split([1, 3])])
def test_a_write_that_cannot_pass_between_a_split_and_its_base_raises(split, device, enable):
    base = rand(4, 4).to(device)
    piece = split(base)[1]
    enable()
    assert_equal([piece * 2], [split(rand(4, 4))[1] * 2])
    for written in (piece, piece[-1], base, base[-1]):
        with pytest.raises(autoshim.AutoshimError, match="before the split"):
            written.mul_(2)
    del piece
    assert_equal([base.fill_(3)], [torch.full((4, 4), 3.0)])


def test_a_split_may_be_written_if_the_program_has_dropped_the_other_side(device, enable):
    def tensors(x):
        weight = x.clone().requires_grad_()
        piece = weight.chunk(2)[1]
        return (x * 1).split(2)[1], weight, piece * piece  # Only the graph holds the weight's piece.

    got, want = tensors(rand(4, 4).to(device)), tensors(rand(4, 4))
    enable()
    with torch.no_grad():
        assert_equal([each.mul_(2) for each in got], [each.mul_(2) for each in want])


@pytest.mark.parametrize("is_written_before", [False, True])
def test_slices_from_before_enable_keep_their_gradients_after_a_write(is_written_before, device, enable):
    def tensors(x):
        weight, plain = x.clone().requires_grad_(), x.clone()
        row, column = weight[1], plain[:, 2]
        if is_written_before:
            weight.detach().mul_(1)
        return weight, plain, row, column

    def gradients(weight, plain, row, column):
        (first,) = torch.autograd.grad(row.sum(), weight)
        weight.detach().mul_(2), column.add_(weight[0])
        return first, *torch.autograd.grad(row.sum() + (plain * plain).sum(), weight)

    got, want = tensors(rand(4, 4).to(device)), tensors(rand(4, 4))
    enable()
    assert_equal(gradients(*got), gradients(*want))


@pytest.mark.parametrize("place", [None, "cpu"])
def test_a_slice_from_before_enable_stays_in_a_graph_from_before_enable(place, device, enable):
    weight = rand(4, 4).to(device).requires_grad_()
    row = weight[1]
    total = (row * 3).sum().to(place)
    enable()
    assert_equal(torch.autograd.grad(total, row), [torch.full((4,), 3.0)])
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified inplace"):
        row.sum()


@pytest.mark.parametrize(
    ("view", "convert"),
    [(lambda x: x[1], torch.Tensor.half), (lambda x: x.split(2)[1], torch.Tensor.half), (lambda x: x[2], torch.sum)],
)
def test_a_slice_is_on_its_own_once_its_base_has_other_data(view, convert, device, enable):
    def tensors(x):
        part = view(x)
        x.data = convert(x)
        return x, part

    got, want = (tensors(torch.arange(16.0).view(4, 4).to(place).clone()) for place in (device, "cpu"))
    enable()
    for base, part in (got, want):
        base.mul_(2), part.add_(1)
    assert_equal(got, want)


def test_no_mirror_stays_listed_under_a_buffer_that_disable_has_freed(device):
    from autoshim.backends.directml import mirrors, records

    with autoshim.enable(report=False), view_programs.every_slice_a_mirror():
        x = rand(3, 4).to(device)
        column = x[1:, 1]
        assert mirrors.is_mirrored(column)
    assert all(records.locate(mirror.copy).buffer == buffer for buffer, mirror in mirrors.by_buffer.items())
    assert_equal([column], [rand(3, 4)[1:, 1]])
