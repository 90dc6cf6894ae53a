"""What an allocation costs, how far the host may run ahead, and what the figures of memory say."""

import sys

import pytest
import torch
from support import device_traffic, python, rand, script

pytestmark = pytest.mark.directml

DRY = {"SOFTDML_DRY": "1", "SOFTDML_MEMORY_MB": "8192"}

# As on a busy machine, the plugin's thread gets the processor only while the program waits.
STARVED = """
        import autoshim, os, softdml, torch, torch_directml
        autoshim.enable(report=False)
        device = torch_directml.device()
        torch.ones(2).to(device).cpu()
        core = {min(os.sched_getaffinity(0))}
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, core)
            if thread != os.getpid():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
"""
needs_scheduler = pytest.mark.skipif(sys.platform != "linux", reason="It sets the scheduling of a thread.")


def output_of(folder, source, **env):
    done = python(script(folder, source), env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize(
    ("function", "kernels"),
    [(torch.empty_like, 0), (lambda x: x[1], 0), (lambda x: x * x, 1), (lambda x: x.t().contiguous(), 1)],
)
def test_float16_is_allocated_without_a_kernel(device, enable, function, kernels):
    enable()
    x = rand(3, 4, dtype=torch.float16).to(device)
    x[1]
    for _ in range(3):
        with device_traffic() as spent:
            function(x)
        assert spent["dispatches"] == kernels


def test_no_float16_result_depends_on_new_memory_being_zero(tmp_path):
    source = """
        import autoshim, torch, torch_directml
        import torch.nn.functional as F
        from support import assert_same_as_cpu, rand, with_gradients
        autoshim.enable(report=False)
        device = torch_directml.device()
        print(torch.empty(2**16, dtype=torch.float16, device=device).cpu().isnan().any().item())
        for function in [
            lambda x: torch.zeros_like(x) + x.new_zeros(4) + x,
            lambda x: x[1:, 0, ::2].sum(0) + x.mean((0, 1, 2)),
            lambda x: F.linear(x, x[0, 0], x[0, 0, 0]).softmax(-1),
            lambda x: torch.baddbmm(torch.empty_like(x[0]), x[0], x[1], beta=0),
            lambda x: F.pad(x, (1, 2)).cumsum(-1),
            lambda x: F.max_pool2d(F.conv2d(x, x[..., :2, :2], padding=1), 2),
            lambda x: F.layer_norm(x, [4]).triu(),
            lambda x: x.gather(3, (x > 0).long()) + torch.diag_embed(x[..., 0]),
        ]:
            for _ in range(3):
                x = rand(2, 2, 4, 4, dtype=torch.float16).requires_grad_()
                assert_same_as_cpu(device, with_gradients(function), x, rtol=2e-2, atol=2e-2)
    """
    assert output_of(tmp_path, source, SOFTDML_POISON="1") == ["True"]


@needs_scheduler
def test_the_heaps_do_not_grow_by_buffers_that_are_about_to_be_freed(tmp_path):
    source = f"""{STARVED}
        x = torch.empty(2**25, device=device)
        for _ in range(100):
            x = x * x
        print(softdml.counters()["memory"], softdml.counters()["device_to_host_copies"])
    """
    held, read_backs = map(int, output_of(tmp_path, source, **DRY))
    assert held < 1.2 * 2**30  # Two tensors take a quarter of a GiB, and all of them 12.5.
    assert read_backs == 1


@needs_scheduler
def test_a_write_refreshes_few_of_the_slices_that_only_queued_work_holds(tmp_path):
    source = f"""{STARVED}
        table = torch.empty(1000, 100, device=device)
        for _ in range(100):
            table[:, 1].neg_()
        print(softdml.counters()["dispatches"])
    """
    assert int(*output_of(tmp_path, source, **DRY)) < 100 * 12


@needs_scheduler
def test_the_process_waits_for_queued_work_before_it_exits(tmp_path):
    """The plugin's thread releases a slice's parent, which is a Python object."""
    source = f"""
        import atexit, weakref
        atexit.register(lambda: print(anchor() is None))
        {STARVED}
        from autoshim.backends.directml import aliasing
        x = torch.ones(2, 4).to(device)
        row = x[1]
        anchor = weakref.ref(aliasing.anchor_of(x))
        row * row
        del row
    """
    assert output_of(tmp_path, source) == ["True"]


def test_threads_can_make_the_heaps_grow_at_once(tmp_path):
    """transformers loads weights on four threads."""
    source = """
        import autoshim, concurrent.futures, threading, torch, torch_directml
        autoshim.enable(report=False)
        device, start = torch_directml.device(), threading.Barrier(4)

        def allocate(_):
            start.wait(60)
            return torch.empty(2 * 10**7, device=device)

        print(len([*concurrent.futures.ThreadPoolExecutor(4).map(allocate, range(48))]))
    """
    assert output_of(tmp_path, source, **DRY) == ["48"]


FILLING = """
    import autoshim, softdml, torch, torch_directml
    autoshim.enable(report=False)
    device, module, blocks = torch_directml.device(), torch.privateuseone, []

    def room():
        return (module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated()) >> 20

    print(room())
    try:
        while True:
            blocks.append(torch.empty(2**22, device=device))
    except torch.cuda.OutOfMemoryError:
        print(len(blocks) * 16, room())
    blocks.clear()
    module.empty_cache()
    print(room(), module.mem_get_info()[0] >> 20, softdml.counters()["memory"] >> 20)
"""


@pytest.mark.parametrize(("budget", "held_back"), [(1024, 225), (3000, 300), (8000, 400)])
def test_free_memory_is_what_can_be_allocated_within_the_budget(tmp_path, budget, held_back):
    figures = output_of(tmp_path, FILLING, **DRY, SOFTDML_BUDGET_MB=str(budget))
    at_first, allocated, when_full, afterwards, free, _ = map(int, figures)
    assert budget - held_back - 2 <= at_first <= budget - held_back
    assert 0 <= at_first - allocated <= 32 and when_full <= 32  # Each of two heaps may have less than a block left.
    assert abs(afterwards - at_first) <= 2
    assert free <= 32  # The heaps stay, as a cache.


def test_without_tiled_resources_tensors_are_counted_and_the_cache_is_given_back(tmp_path):
    figures = output_of(tmp_path, FILLING, SOFTDML_DRY="1", SOFTDML_MEMORY_MB="1024", SOFTDML_TILED="0")
    at_first, allocated, when_full, afterwards, free, held = map(int, figures)
    assert 790 < at_first <= allocated and when_full == 0
    assert 790 < afterwards == free < 800
    assert held < 40


def test_views_and_conversions_on_a_full_device_raise_the_error_that_applications_catch(tmp_path):
    source = """
        import autoshim, contextlib, torch, torch_directml
        autoshim.enable(report=False)
        device, blocks = torch_directml.device(), []
        x, packed = (torch.empty(4096, 4096, dtype=dtype, device=device) for dtype in (torch.int8, torch.bfloat16))
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while True:
                blocks.append(torch.empty(2**18, device=device))
        for use in ("x[1:]", "x[:, 1:2048]", "x.view(torch.int16)", "x.resize_(2**26)", "x >> 1", "packed * 2"):
            try:
                eval(use)
            except torch.cuda.OutOfMemoryError:
                print("refused")
    """
    assert output_of(tmp_path, source, SOFTDML_DRY="1", SOFTDML_MEMORY_MB="500") == ["refused"] * 6


def test_a_slice_of_27_mb_in_187_holds_little_more_than_itself(tmp_path):
    source = """
        import autoshim, torch, torch_directml
        from autoshim.backends.directml import memory, queue
        autoshim.enable(report=False)
        device = torch_directml.device()
        wide, x = (torch.empty(4352, width, dtype=torch.float16, device=device) for width in (21504, 3072))
        writes = "wide[:, 3072:6144] = x", *(f"wide[:, -3072:] {sign}= x" for sign in "/*+")
        for statement in ("part = wide[:, 3072:6144]", *writes):
            queue.drain(device)
            before = memory.in_use(0)[0]
            exec(statement)
            print((memory.in_use(0)[0] - before) / x.nbytes)
            part = None
    """
    read, *written, multiplied, added = map(float, output_of(tmp_path, source, **DRY))
    assert 0.99 < read < 1.1 and max(written) < 2.5
    assert max(multiplied, added) < 3.1  # In float16 these need a contiguous copy, to stay finite near 65,504.


def test_unpacking_a_layer_takes_few_kernels_and_little_traffic(tmp_path):
    source = """
        import autoshim, fullsize, softdml, torch_directml
        autoshim.enable(report=False)
        for name in ("q8", "q4", "nf4"):
            step = getattr(fullsize, f"full_unpack_{name}")(torch_directml.device())
            step(), step()
            before = softdml.counters()
            step()
            for key in ("dispatches", "bytes_bound", "device_to_host_copies"):
                print(softdml.counters()[key] - before[key])
    """
    limits = [12, 150e6, 0, 20, 300e6, 0, 45, 1200e6, 0]
    figures = [*map(int, output_of(tmp_path, source, **DRY))]
    assert all(figure <= limit for figure, limit in zip(figures, limits, strict=True)), figures
