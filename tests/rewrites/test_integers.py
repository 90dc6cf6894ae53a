"""What models do with positions, masks and ids stays on the device, and is exact in all 64 bits."""

import pytest
import torch
from support import assert_same_as_cpu, device_traffic
from torch.nn import functional

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]

IDS = torch.randint(-(2**62), 2**62, (3, 300), generator=torch.Generator().manual_seed(0)) >> torch.arange(300) % 60

WORK = {
    "positions from a mask": lambda ids: ((ids > 0).long().cumsum(-1) - 1).masked_fill(ids <= 0, 1),
    "starts of packed sequences": lambda ids: ids.cummax(1),
    "running totals": lambda ids: (ids.cumsum(1), ids.sum(1), ids.diff()),
    "sorting": lambda ids: (ids.sort(dim=1, stable=True), ids.topk(3).values, ids.amax(1), ids.median(1).values),
    "searching": lambda ids: (torch.searchsorted(ids.sort().values, ids), torch.isin(ids, ids[0, :3])),
    "comparisons": lambda ids: (ids < ids.flip(0), ids == ids[0], ids.clamp(-5, 2**40), ids.abs(), ids.sign()),
    "hashing": lambda ids: ((ids * 31 + 7) % 1_000_003, ids // 7, ids ^ (ids >> 30), ids << 1),
    "shifted labels": lambda ids: (functional.pad(ids, (0, 1), value=-100)[:, 1:], ids.roll(1, 1), ids.tril()),
    "gathers and scatters": lambda ids: (ids.gather(1, ids % 300), ids.scatter_add(1, ids % 5, ids)),
    "scatters in place": lambda ids: (
        ids.clone().scatter_(1, ids[:, :1] % 300, ids[:, 1:2]),
        ids.clone().scatter_(1, ids[:, :5] % 300, 2**40 + 1),
    ),
    "rows written in place": lambda ids: (
        ids.clone().index_copy_(0, ids[0, :1] % 3, ids[2:]),
        ids.clone().index_put_((ids[0, :1] % 3,), ids[2]),
        ids.clone().put_(ids[0, :1] % 900, ids[1, :1]),
    ),
    "one_hot": lambda ids: functional.one_hot(ids % 10, 10),
}


@pytest.mark.parametrize("name", WORK)
def test_it_is_exact_and_copies_nothing_to_the_host(name, device):
    assert_same_as_cpu(device, WORK[name], IDS)
    ids = IDS.to(device)
    with device_traffic() as traffic:
        WORK[name](ids)
    assert traffic["device_to_host_copies"] == 0
