"""An index that is out of range raises by the next copy to the host, and nothing waits for the check."""

import pytest
import reports_open
import torch
import torch.nn.functional as F
from support import device_traffic, rand

pytestmark = pytest.mark.directml

USES = {
    "embedding": lambda table, index: F.embedding(index, table),
    "bfloat16 embedding": lambda table, index: F.embedding(index, table.bfloat16()),
    "bag": lambda table, index: F.embedding_bag(index.view(1, -1), table),
    "cross_entropy": lambda table, index: F.cross_entropy(table.t()[:2], index),
    "loss of images": lambda table, index: F.nll_loss(table[:, :2].reshape(1, 5, 1, 2), index.view(1, 1, 2)),
}
READS = {"cpu": torch.Tensor.cpu, "item": lambda x: x.sum().item(), "tolist": torch.Tensor.tolist}


@pytest.mark.parametrize(("bad", "read"), [(5, "cpu"), (-1, "item"), (2**40, "tolist")])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_raises_once_at_the_next_read(use, bad, read, device, enable):
    enable()
    table, index = rand(5, 3).to(device), torch.tensor([0, 4]).to(device)
    for _ in range(2):
        READS[read](use(table, index))
    index[1] = bad
    for _ in range(2):
        with device_traffic() as traffic:
            result = use(table, index)
        assert traffic["device_to_host_copies"] == 0
        with pytest.raises(IndexError, match=r"out of (range|bounds) .* 5 "):
            READS[read](result)
    assert table.cpu().shape == (5, 3)


def test_an_ignored_class_is_no_error(device, enable):
    enable()
    scores, target = rand(3, 4), torch.tensor([-100, 3, 0])
    torch.testing.assert_close(
        F.cross_entropy(scores.to(device), target.to(device)).cpu(), F.cross_entropy(scores, target)
    )


def test_an_error_outlasts_many_steps_with_no_read(device, enable):
    enable()
    table = rand(5, 3).to(device)
    for value in [7] + [1] * 40:
        result = F.embedding(torch.tensor([value]).to(device), table)
    with pytest.raises(IndexError):
        result.cpu()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[i],
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i.view(1, 2)),
        lambda x, i: x.scatter(0, i.view(1, 2), 1.0),
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: F.embedding(i, x),
    ],
)
def test_verify_checks_every_index_at_once(use, device, enable):
    enable(verify=0.01)
    x = rand(5, 3).to(device)
    for _ in range(3):
        use(x, torch.tensor([0, 4]).to(device))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        use(x, torch.tensor([0, 5]).to(device))


@pytest.mark.parametrize("name", [name for name in vars(reports_open) if name.startswith("case_")])
def test_a_reported_failure_gives_the_cpus_answer(name, device, enable):
    enable()
    case, tolerance = getattr(reports_open, name), 2e-2 if name[5:] in reports_open.LOW_PRECISION else 1e-4
    options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True, "check_device": False}
    torch.testing.assert_close(case(device), case(torch.device("cpu")), **options)
