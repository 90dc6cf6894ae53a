"""A slice with large gaps costs its own size, and is a view all the same."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from backends.directml import view_programs
from support import assert_same_as_cpu, device_traffic, rand, with_gradients

from autoshim.backends.directml import memory, mirrors, queue
from autoshim.backends.directml.regions import Region

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture
def _mirrored():
    with view_programs.every_slice_a_mirror():
        yield


def held_by(device, action):
    """The most that the plugin holds for an action, whose work stays queued until it has returned."""
    queue.drain(device)
    before = memory.in_use(device.index)[0]
    result = action()
    return memory.in_use(device.index)[0] - before, result


@pytest.mark.usefixtures("_mirrored")
@pytest.mark.parametrize(
    ("dtype", "differentiable"),
    [(torch.float32, False), (torch.int64, False), (torch.float32, True), (torch.bfloat16, True)],
)
def test_random_programs_match_the_cpu(device, dtype, differentiable):
    for seed in range(25, 45):
        text, want, got = view_programs.run(seed, device, dtype, differentiable)
        torch.testing.assert_close(got, want, **EXACT, msg=lambda difference, text=text: f"{text}\n{difference}")


@pytest.mark.parametrize("start", [8, 1024, 6144])
def test_a_slice_of_a_fused_projection_holds_its_own_size(device, start):
    wide = torch.empty(1, 200, 7168, dtype=torch.float16, device=device)
    held, part = held_by(device, lambda: wide[..., start : start + 1024])
    assert part.nbytes <= held < 1.1 * part.nbytes
    factor = torch.empty_like(part)
    assert held + held_by(device, lambda: part.div_(factor))[0] < 1.2 * part.nbytes
    assert held_by(device, lambda: part.mul_(factor))[0] < 1.1 * part.nbytes  # An exact product needs a packed copy.
    with device_traffic() as spent:
        part.unflatten(-1, (8, 128)).transpose(1, 2)
    assert (spent["dispatches"], spent["bytes_bound"]) == (0, 0)


def test_the_columns_of_a_table_take_a_write_and_little_memory(device):
    table = torch.zeros(1100, 256).to(device)
    held, columns = held_by(device, lambda: table.split(1, dim=1))
    assert held < 2.1 * table.nbytes
    with device_traffic() as spent:
        columns[-1].fill_(1)
    assert spent["dispatches"] < 10  # The other columns are not read again.
    table[3] = 2
    assert [each.sum().item() for each in (table, columns[-1], columns[7])] == [1099 + 512, 1101, 2]


def test_attention_on_parts_of_a_slice_holds_nothing_of_the_gaps(device):
    def attend(wide):
        return F.scaled_dot_product_attention(*wide[..., :48].view(1, 16, 3, 2, 8).permute(2, 0, 3, 1, 4))

    wide = rand(1, 16, 2**14)
    assert_same_as_cpu(device, with_gradients(attend), wide.requires_grad_())
    wide = wide.detach().to(device)
    assert held_by(device, lambda: attend(wide))[0] < wide.nbytes / 10


def test_a_slice_and_its_base_are_freed_together(device):
    def make_and_drop():
        base = torch.empty(300, 1000, device=device)
        assert mirrors.is_mirrored(base[:, 1:9][1:].view(torch.int32))
        del base
        queue.drain(device)

    held_by(device, make_and_drop)  # The constants that it uses stay.
    assert held_by(device, make_and_drop)[0] < 1000


def _saved_with_its_base(x):
    file = io.BytesIO()
    torch.save([x, x[:, 1:3]], file)
    base, part = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    part.add_(1)
    return base, part


def _copied_with_its_base(x):
    base, part = copy.deepcopy([x, x[:, 1:3]])
    base.add_(1)
    return base, part


def _held_only_by_a_parameter(x):
    weight = torch.nn.Parameter(torch.empty_like(x))
    weight.data = x[:, 1:3]
    mirrors.sweep()
    weight.data.mul_(2)
    x[1] = 3
    return weight


def _in_inference_mode(x):
    with torch.inference_mode():
        part, made = x[:, 1:3], x * 2
        made[:, 1:3] = part.add_(1)
        return part, made, part.is_inference()


PROGRAMS = {
    "numbers of the base": lambda x: (x[:, 1:3].as_strided((2, 3), (6, 1), 2), torch.as_strided(x[:, 2], (3,), (1,))),
    "numbers on a detached slice": lambda x: x[:, 1:3].detach().as_strided((2, 3), (6, 1)).add_(1),
    "restrided in place": lambda x: x[:, 1:3].as_strided_((2, 2), (6, 2)).add_(1),
    "transposed in place": lambda x: x[:, 1:3].t_()[1].add_(1),
    "resized": lambda x: x[:, 1:3].resize_(7).add_(1),
    "layout": lambda x: [(y := x[1:, 1:4].t()).stride(), y.stride(-1), y.data_ptr() - x.data_ptr()],
    "copies stay copies": lambda x: (x[:, 1:3].contiguous().add_(1), x[:, 2].reshape(-1).contiguous().add_(1)),
    "complex": lambda x: torch.view_as_complex(x.float()[:, 2:].unflatten(-1, (2, 2)))[1:, 1].mul_(2j),
    "wider dtype": lambda x: x[:, 2:4].view(torch.int64 if x.itemsize == 4 else torch.int32).zero_(),
    "overlapping slices": lambda x: [(y := x[:, 1:4]), x[1:, 2:5].add_(1), y[:2].mul_(2)],
    "uploaded": lambda x: x[:, 1:3].copy_(torch.ones(2)),
    "saved": _saved_with_its_base,
    "deep copy": _copied_with_its_base,
    "parameter": _held_only_by_a_parameter,
    "inference mode": _in_inference_mode,
    "forward mode": lambda x: torch.func.jvp(lambda y: y.t()[1:].sin(), (x[:, 1:3],), (x.new_ones(4, 2),)),
}


@pytest.mark.usefixtures("_mirrored")
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mirror_behaves_as_the_cpus_view(device, program, dtype):
    assert_same_as_cpu(device, program, rand(4, 6, dtype=dtype))


@pytest.mark.usefixtures("_mirrored")
def test_as_strided_that_autograd_could_not_follow_is_refused(device):
    leaf = rand(4, 6).to(device)[:, 1:3].detach().requires_grad_()
    with pytest.raises(RuntimeError, match="autograd cannot follow"):
        leaf.as_strided((2,), (6,))


def test_regions_that_are_said_to_lie_apart_share_no_element():
    places = torch.arange(60).view(3, 4, 5)
    cuts = [slice(None), slice(0, 1), slice(1, 3), slice(1, None, 2), slice(2, None)]
    views = [places[a, b, c] for a in cuts[:3] for b in cuts for c in cuts]
    found = [(Region(view.storage_offset(), view.shape, view.stride()), set(view.flatten().tolist())) for view in views]
    apart = [first.isdisjoint(second) for a, first in found for b, second in found if not a.may_overlap(b)]
    assert len(apart) > 1000 and all(apart)
