"""The device's module answers what applications ask of `torch.cuda`."""

import os
import pickle
import types
from multiprocessing.reduction import ForkingPickler

import pytest
import reports_open
import torch
from support import rand
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import autoshim
from autoshim.backends.base import Backend
from autoshim.patches.device_module.memory import Memory

pytestmark = pytest.mark.usefixtures("out_of_tree")

MIB = 2**20
CASES = "fork_rng rng_state_roundtrip memory_allocated mem_get_info empty_cache synchronize pin_then_upload"


@pytest.fixture
def module(enable, device):
    enable()
    return torch.get_device_module(device)


@pytest.mark.parametrize("name", [*CASES.split(), "ddp_one_process"])
def test_a_reported_failure_gives_the_cpus_answer(name, module, device):
    case = getattr(reports_open, f"case_{name}")
    torch.testing.assert_close(case(device), case(torch.device("cpu")), check_device=False)


def test_the_peak_remembers_a_tensor_that_is_gone_until_it_is_reset(module, device):
    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    torch.ones(2 * MIB).to(device)[0].item()
    torch.ones(1).to(device).item()
    assert module.memory_allocated() < before + MIB
    assert before + 8 * MIB <= module.max_memory_allocated() + 4096 < before + 20 * MIB
    assert module.max_memory_reserved() >= module.memory_stats()["allocated_bytes.all.peak"] > 8 * MIB - 4096
    module.reset_peak_memory_stats()
    assert module.max_memory_allocated() < before + MIB


@pytest.mark.directml
def test_the_name_and_the_total_are_the_adapters(module, backend, device):
    total = int(os.environ.get("SOFTDML_MEMORY_MB", 4096)) * MIB
    assert module.get_device_properties(device) == ("softdml (CPU)", total)
    assert backend.total_memory(device) == total  # And not the figure that is assumed, which happens to be the same.


@pytest.mark.vulkan
def test_a_backend_that_keeps_no_count_has_its_tensors_added_up(module, device):
    memory = Memory(types.SimpleNamespace(backend=Backend("unknown", device.type, "PrivateUse1")))
    before = memory.memory_allocated()
    block = torch.ones(1000).to(device)
    views = block[:10], block.view(10, 100)
    assert memory.memory_allocated() - before == 4000
    del block, views
    assert memory.memory_allocated() == before
    with FakeTensorMode():  # torch.compile leaves these behind.
        fake = torch.empty(1000, device=device)
    assert fake.device == device and memory.memory_allocated() == before


@pytest.mark.directml
@pytest.mark.parametrize(("wrong", "message"), [(5, "invalid device ordinal 5"), ("cpu", "Expected a privateuseone")])
def test_a_device_that_is_not_there_is_refused(module, wrong, message):
    for function in (module.set_device, module.synchronize, module.memory_allocated, module.get_device_name):
        with pytest.raises((RuntimeError, ValueError), match=message):
            function(wrong)


def test_work_on_a_side_stream_is_timed_by_events(module, device):
    start, end, untimed = module.Event(enable_timing=True), module.Event(enable_timing=True), module.Event()
    side = module.Stream()
    start.record()
    with module.device(device), module.stream(side):
        y = rand(4, 4).to(device) * 2
    module.current_stream().wait_stream(side)
    y.record_stream(module.current_stream())
    side.record_event(end).synchronize()
    untimed.record()
    assert start.elapsed_time(end) > 0 and untimed.query() and module.current_device() == device.index
    assert torch.equal(y.cpu(), rand(4, 4) * 2)
    with pytest.raises(RuntimeError, match="enable_timing"):
        start.elapsed_time(untimed)


def test_seeding_the_device_repeats_its_draws(module, device):
    def draws(seed):
        module.manual_seed(seed)
        return torch.rand(4, device=device).tolist()

    assert draws(1) == draws(1) != draws(2)
    assert module.initial_seed() == 2
    with FakeTensorMode():
        torch.manual_seed(3)
    assert module.initial_seed() == 3


DRAWS = {
    "rand": lambda x: torch.rand_like(x),
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype, device=x.device),
    "randint": lambda x: torch.randint_like(x, 100),
    "randperm": lambda x: torch.randperm(32, device=x.device),
    "bernoulli": torch.bernoulli,
    "dropout": lambda x: nn.functional.dropout(x, 0.25),
    "multinomial": lambda x: torch.multinomial(x, 8),
    "exponential": lambda x: x.clone().exponential_(),
    "poisson": lambda x: torch.poisson(x * 9),
    "cauchy": lambda x: x.clone().cauchy_(),
    "rrelu": lambda x: nn.functional.rrelu(-x, training=True),
}


@pytest.mark.directml
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_every_draw_follows_the_devices_seed_and_leaves_the_cpus_generator_alone(module, device, dtype):
    x = torch.full((32,), 0.5, dtype=dtype).to(device)

    def run(draw, cpu_seed, device_seed):
        torch.manual_seed(cpu_seed)
        before = torch.get_rng_state()
        module.manual_seed(device_seed)
        return draw(x).tolist(), torch.equal(torch.get_rng_state(), before)

    def follows(draw):
        first, again, other = run(draw, 0, 7), run(draw, 1, 7), run(draw, 0, 8)
        return first == again != other and first[1] and other[1]

    assert [name for name, draw in DRAWS.items() if not follows(draw)] == []


@pytest.mark.directml
@pytest.mark.parametrize("is_seeded_meanwhile", [False, True])
def test_the_devices_seed_outlasts_enable_but_not_a_seed_for_everything(module, device, enable, is_seeded_meanwhile):
    torch.manual_seed(1)
    module.manual_seed(7)
    enable()
    autoshim.disable()
    if is_seeded_meanwhile:
        torch.manual_seed(1)
    enable()
    got = torch.rand(3, device=device).cpu()
    assert torch.equal(got, torch.rand(3, generator=torch.manual_seed(1 if is_seeded_meanwhile else 7)))


@pytest.mark.directml
@pytest.mark.parametrize("order", [1, -1])
def test_the_two_random_states_can_be_restored_in_either_order(module, device, order):
    torch.manual_seed(0)
    saved = [(owner, owner.get_rng_state()) for owner in (module, torch)]
    want = torch.randperm(9), torch.rand(3, device=device).cpu()
    for owner, state in saved[::order]:
        owner.set_rng_state(state)
    torch.testing.assert_close((torch.randperm(9), torch.rand(3, device=device).cpu()), want)


@pytest.mark.directml
@pytest.mark.parametrize("also", [[], ["manual_seed"], ["manual_seed", "manual_seed_all"]])
def test_one_seed_for_everything_gives_the_cpus_numbers(module, device, also):
    def run(place):
        module.manual_seed(5)
        torch.manual_seed(1)
        for name in also if place == device else ():
            getattr(module, name)(1)
        return torch.rand(3), nn.functional.dropout(torch.ones(16, device=place)), torch.randperm(9)

    torch.testing.assert_close(run(device), run(torch.device("cpu")), check_device=False, rtol=0, atol=0)


def test_ranks_with_their_own_device_seeds_shuffle_alike(module, device, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    def run(rank):
        torch.manual_seed(42)
        module.manual_seed(42 + rank)
        return torch.rand(4, device=device).tolist(), torch.rand(4).tolist()

    (noise, order), (other_noise, other_order) = run(0), run(1)
    assert order == other_order and order != noise != other_noise


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("place", ["device", pytest.param("cpu", marks=pytest.mark.directml)])
def test_checkpointing_replays_the_draws_of_a_device_with_its_own_seed(module, device, reentrant, place):
    torch.manual_seed(0)
    module.manual_seed(1)
    x = torch.ones(64, device=device if place == "device" else place, requires_grad=True)
    y = checkpoint(lambda x: nn.functional.dropout(x.to(device), 0.5), x, use_reentrant=reentrant)
    after = module.get_rng_state()
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.detach().cpu()) and torch.equal(module.get_rng_state(), after)


@pytest.mark.filterwarnings("ignore:pin_memory_device is deprecated")
def test_a_pinned_loader_gives_pinned_batches(module, device):
    loader = DataLoader(TensorDataset(rand(4, 3)), 4, pin_memory=True, pin_memory_device=device.type)
    ((batch,),) = loader
    assert batch.is_pinned() and batch[1:].is_pinned() and not batch.clone().is_pinned()
    assert batch.pin_memory() is batch and torch.equal(batch, rand(4, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bfloat16])
def test_a_tensor_for_another_process_keeps_its_device_and_kind(module, device, dtype):
    def sent(value):
        return pickle.loads(ForkingPickler.dumps(value))

    view, parameter = sent((rand(4, 3, dtype=dtype).to(device)[1:].t(), nn.Parameter(rand(2).to(device))))
    assert view.device == parameter.device == device and isinstance(parameter, nn.Parameter)
    torch.testing.assert_close(view.cpu(), rand(4, 3, dtype=dtype)[1:].t())
    with pytest.raises(RuntimeError, match="detach"):
        sent(parameter * 2)


def test_a_stand_in_reaches_another_process_as_one(module, device):
    x = pickle.loads(ForkingPickler.dumps(rand(3, dtype=torch.bfloat16).to(device)))
    assert x.device == device and torch.equal(x.cpu(), rand(3, dtype=torch.bfloat16))


def test_sharing_device_memory_raises(module, device):
    tensors = rand(2).to(device), rand(2, dtype=torch.bfloat16).to(device)
    for share in (nn.Linear(2, 2).to(device).share_memory, *(each.share_memory_ for each in tensors)):
        with pytest.raises(autoshim.AutoshimError, match="cannot share memory"):
            share()
    assert nn.Linear(2, 2).share_memory().weight.is_shared()


def test_data_parallel_uses_the_one_device(module, device):
    net = nn.Linear(3, 2)
    want = net(rand(4, 3))
    got = nn.DataParallel(net)(rand(4, 3))
    assert got.device == device
    torch.testing.assert_close(got.cpu(), want)


def test_the_additions_go_with_disable_and_a_policy_can_refuse_them(enable, device):
    module = torch.get_device_module(device)
    enable()
    assert hasattr(module, "Stream")
    autoshim.disable()
    assert not hasattr(module, "Stream")
    enable('[[patch]]\nname = "device_module"\nenabled = false')
    assert not hasattr(module, "Stream")
