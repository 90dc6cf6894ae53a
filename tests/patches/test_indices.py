"""An index that is out of range raises by the next copy to the host, and nothing waits for the check."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, device_traffic, rand, with_gradients

import autoshim
from autoshim.patches.indices import pending

#: Each takes a table of 5 x 3 and two indices, with the least index that it allows.
USES = {
    "embedding": (lambda x, i: F.embedding(i, x), 0),
    "bfloat16 embedding": (lambda x, i: F.embedding(i, x.bfloat16()), 0),
    "bag": (lambda x, i: F.embedding_bag(i.view(1, -1), x), 0),
    "cross_entropy": (lambda x, i: F.cross_entropy(x.t()[:2], i), 0),
    "loss of images": (lambda x, i: F.nll_loss(x[:, :2].reshape(1, 5, 1, 2), i.view(1, 1, 2)), 0),
    "x[i]": (lambda x, i: x[i], -5),
    "x[:, i] of int32": (lambda x, i: x.t()[:, i.clamp(-9, 9).int()], -5),
    "x[j, i]": (lambda x, i: x.t()[torch.zeros_like(i), i], -5),
    "x[mask, i]": (lambda x, i: x.t()[torch.tensor([True, False, True]).to(x.device), i], -5),
    "complex x[i]": (lambda x, i: torch.complex(x, x)[i].real, -5),
    "index_put": (lambda x, i: x.index_put((i,), x[:2]), -5),
    "index_put_ that accumulates": (lambda x, i: x.clone().index_put_((i,), x[:2], accumulate=True), -5),
    "index_select": (lambda x, i: x.index_select(0, i), 0),
    "gather": (lambda x, i: x.gather(0, i.view(2, 1).expand(2, 3)), 0),
    "gather of a part": (lambda x, i: x.gather(-2, i.view(1, 2)), 0),
    "scatter_": (lambda x, i: x.clone().scatter_(0, i.view(1, 2), 1.0), 0),
    "scatter_add": (lambda x, i: x.scatter_add(0, i.view(1, 2), x), 0),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(0, i.view(1, 2), x, "amax"), 0),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), 0),
    "index_copy_": (lambda x, i: x.clone().index_copy_(0, i, x[:2]), 0),
    "index_fill": (lambda x, i: x.index_fill(0, i, 2.0), -5),
    "take": (lambda x, i: x[:, 0].take(i), -5),
    "put": (lambda x, i: x[:, 0].put(i, x[0, :2]), -5),
    "one_hot": (lambda x, i: F.one_hot(i, 5), 0),
    "max_unpool": (lambda x, i: F.max_unpool1d(x[:1, :2], i.view(1, 2), 2, output_size=[5]), 0),
}
#: Each takes a table of 0 x 1 and two indices.
MOVING_NOTHING = {
    "x[:, i]": lambda x, i: x[:, i],
    "x[:, list]": lambda x, i: x[:, [1, 0]],
    "x[nothing, i]": lambda x, i: x.new_ones(1, 1)[i.new_empty(0, 1), i],
    "index_put": pytest.param(  # torchvulkan's own kernel raises.
        lambda x, i: x.index_put((i.new_empty(0, 1), i), x.new_ones(())), marks=pytest.mark.directml
    ),
    "index_add": lambda x, i: x.index_add(1, i, x.new_empty(0, 2)),
    "index_copy": lambda x, i: x.index_copy(1, i, x.new_empty(0, 2)),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
}
READS = [torch.Tensor.cpu, lambda x: x.sum().item(), torch.Tensor.tolist, lambda x: torch.equal(x, x + 1)]


@pytest.mark.usefixtures("shimmed")
class TestOnTheDevice:
    @pytest.mark.parametrize(("use", "low"), USES.values(), ids=USES)
    def test_it_raises_once_by_the_next_read(self, use, low, device):
        table, index = rand(5, 3).to(device), torch.tensor([1, 4]).to(device)
        for good in (4, low, 4):
            index[1] = good
            torch.testing.assert_close(use(table, index).cpu(), use(table.cpu(), index.cpu()))
        for bad, read in zip((5, low - 1, 2**40, -(2**33)), READS, strict=True):
            index.data[1] = bad
            with pytest.raises((IndexError, RuntimeError), match=r"(?i)out of|invalid|expected|class values"):
                read(use(table, index))
            assert table.cpu().shape == (5, 3)

    @pytest.mark.directml
    def test_nothing_waits_for_the_check_and_it_costs_one_kernel(self, device):
        table, index = rand(5, 3).to(device), torch.tensor([0, 5]).to(device)
        with device_traffic() as traffic:
            result = table.index_select(0, index)
        assert (traffic["device_to_host_copies"], traffic["dispatches"]) == (0, 2)
        with pytest.raises(IndexError, match="out of bounds for size 5 in index_select"):
            result.cpu()

    @pytest.mark.parametrize("use", MOVING_NOTHING.values(), ids=MOVING_NOTHING)
    def test_an_index_that_moves_no_element_is_not_checked(self, use, device):
        assert_same_as_cpu(device, use, rand(0, 1), torch.tensor([1, 0]))

    @pytest.mark.parametrize("use", [lambda x, i: x[i], lambda x, i: x.index_put((i,), x.new_ones(()))])
    def test_an_index_into_an_empty_axis_raises(self, use, device):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            use(rand(0, 1).to(device), torch.tensor([1, 0]).to(device)).cpu()

    def test_an_ignored_class_and_a_backward_pass_are_no_error(self, device):
        loss = with_gradients(lambda x, i, target: F.cross_entropy(x[i], target))
        assert_same_as_cpu(
            device, loss, rand(3, 4).requires_grad_(), torch.tensor([-3, 2, 2]), torch.tensor([-100, 3, 0])
        )

    def test_an_error_outlasts_many_steps_with_no_read(self, device):
        tables = [rand(rows, 1).to(device) for rows in range(2, 22)]
        good, bad = torch.tensor([1]).to(device), torch.tensor([30]).to(device)
        with pytest.raises(IndexError):
            F.embedding(bad, tables[0])
            [F.embedding(good, table) for table in tables * 8][-1].cpu()

    @pytest.mark.directml
    def test_the_bounds_are_exact_past_the_integers_of_float32(self, device):
        size = 2**24 + 5
        vector = torch.ones(1).to(device).expand(size)
        assert vector.index_select(0, torch.tensor([0, size - 1]).to(device)).tolist() == [1, 1]
        for bad in (size, -1):
            with pytest.raises(IndexError):
                vector.index_select(0, torch.tensor([0, bad]).to(device)).cpu()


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


@pytest.mark.directml
def test_a_long_index_is_still_checked_once_its_plan_is_replayed(device, enable):
    enable()
    table, index = rand(16).to(device), torch.zeros(pending._MAX_COPIED + 1, dtype=torch.int32)
    for _ in range(6):
        assert table[index.to(device)][:1].item() == table[0].item()
    index[7] = 16
    with pytest.raises(IndexError):
        table[index.to(device)].cpu()


def test_a_call_is_checked_though_backward_has_warmed_its_plan(device, enable):
    enable()
    good, bad, rows = torch.tensor([0, 1]).to(device), torch.tensor([0, 9]).to(device), rand(2, 3).to(device)
    for _ in range(6):
        rand(5, 3).to(device).requires_grad_().index_select(0, good).backward(rows)
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match="out of"):
        torch.zeros(5, 3).to(device).index_add_(0, bad, rows).cpu()


@pytest.mark.directml
@pytest.mark.usefixtures("shimmed")
class TestAcrossThreads:
    @pytest.fixture
    def table(self, device):
        return rand(4, 1).to(device)

    @staticmethod
    def look_up(table, row):
        return table.index_select(0, torch.tensor([row]).to(table.device))

    @pytest.mark.parametrize("later_checks", [0, 200])
    def test_the_thread_at_fault_gets_the_error_though_another_reads_first(self, table, later_checks):
        with ThreadPoolExecutor(1) as reader:
            self.look_up(table, 9)
            for step in range(later_checks):
                self.look_up(table[:1].expand(step + 1, 1), 0)
            assert isinstance(reader.submit(table.cpu).exception(), IndexError)
            assert reader.submit(table.cpu).exception() is None
        with pytest.raises(IndexError):
            table.cpu()
        table.cpu()

    def test_a_thread_whose_indices_were_right_gets_no_second_error(self, table):
        with ThreadPoolExecutor(1) as worker:
            self.look_up(table, 0)
            assert isinstance(worker.submit(lambda: self.look_up(table, 9).cpu()).exception(), IndexError)
            table.cpu()

    def test_the_error_of_a_thread_that_has_ended_goes_to_the_next_reader(self, table):
        with ThreadPoolExecutor(1) as worker:
            result = worker.submit(self.look_up, table, 9).result()
        with pytest.raises(IndexError):
            result.cpu()
        table.cpu()

    def test_an_error_in_a_backward_hook_is_that_of_the_thread_which_called_backward(self, table):
        table.requires_grad_().register_hook(lambda gradient: gradient + self.look_up(gradient, 9))
        (table * 2).sum().backward()
        with ThreadPoolExecutor(1) as reader:
            assert isinstance(reader.submit(table.cpu).exception(), IndexError)
        with pytest.raises(IndexError):
            table.cpu()

    def test_disabling_raises_an_error_that_another_thread_has_found(self, table, enable):
        enable()
        self.look_up(table, 9)
        with ThreadPoolExecutor(1) as reader:
            assert isinstance(reader.submit(table.cpu).exception(), IndexError)
        with pytest.raises(IndexError):
            autoshim.disable()


@pytest.mark.parametrize("switch", [autoshim.disable, lambda: autoshim.enable(report=False)], ids=["off", "again"])
def test_switching_the_shim_raises_an_error_that_is_still_due(switch, device, enable):
    enable()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        rand(4).to(device).index_select(0, torch.tensor([9]).to(device))
        switch()
    autoshim.disable()
