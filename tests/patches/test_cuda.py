"""Under `as_cuda`, every way of asking for CUDA gives the device, and what the program is told agrees with itself."""

import ast
import contextlib
import copy
import importlib.util
import io
import pickle
import sys
import threading
import types
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import python, rand
from torch import nn, randn, tensor
from torch.cuda import is_available
from torch.utils.checkpoint import checkpoint

import autoshim

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

CUDA = torch.device("cuda", 0)


def real_device(x):
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(x)


@pytest.fixture(scope="module", autouse=True)
def as_cuda(out_of_tree):
    with autoshim.enable(as_cuda=True, report=False):
        yield


@pytest.fixture
def on_device(device):
    """Whether tensors are on the backend, and say that they are on CUDA."""

    def check(*tensors):
        said = {(x.device, x.is_cuda, x.get_device(), x.type().startswith("torch.cuda.")) for x in tensors}
        return said == {(CUDA, True, 0, True)} and {real_device(x) for x in tensors} == {device}

    return check


@pytest.mark.parametrize("name", ["cuda", "cuda:0", torch.device("cuda"), CUDA, 0, np.int64(0)], ids=repr)
def test_each_spelling_of_the_device_is_taken_everywhere(name, on_device):
    x = rand(2, 3)
    moved = x.to(name), x.to(device=name), x.to(name, torch.half), x.cuda(name), torch.Tensor.to(x, name)
    made = torch.zeros(2, device=name), torch.arange(3, device=name), torch.fft.rfftfreq(4, device=name)
    copied = torch.as_tensor([1], device=name), torch.ones_like(x, device=name), x.new_full((2,), 3, device=name)
    imported_earlier = randn(2, device=name), tensor([1.0], device=name)
    layers = nn.Linear(2, 2).to(name), nn.Linear(2, 2).cuda(name), nn.Linear(2, 2, device=name)
    assert on_device(*moved, *made, *copied, *imported_earlier, *(layer.weight for layer in layers))
    assert torch.equal(moved[0].cpu(), x) and not x.is_cuda and x.device.type == "cpu"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_tensors_device_places_the_next(dtype, on_device):
    x = rand(3, dtype=dtype).cuda()
    assert on_device(x, torch.Tensor.cuda(rand(1)), torch.eye(2, device=x.device), rand(3).to(x), rand(3).type_as(x))
    assert x.to(x.device) is x and x.cuda() is x and x.to(torch.int64, True).dtype == torch.int64


def test_a_device_made_from_an_index_is_cuda_and_is_saved_as_any_other():
    assert torch.device(0) == CUDA and isinstance(CUDA, torch.device) and isinstance(CUDA, torch.device | str)
    assert torch.load(saved([torch.device(0)]), weights_only=True) == [copy.deepcopy(CUDA)]


def test_another_thread_is_served_too(on_device):
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(2, device="cuda")))
    thread.start()
    thread.join()
    assert on_device(*made) and made


def test_a_device_that_is_not_there_is_refused():
    for place in (rand(2).cuda, torch.cuda.set_device, torch.cuda.device, torch.cuda.get_device_name):
        with pytest.raises(RuntimeError, match="invalid device ordinal: there is no cuda:1"):
            place(1)
    with pytest.raises(RuntimeError, match="must be cuda device"):
        rand(2).cuda("cpu")


def test_the_default_device_can_be_cuda(on_device):
    with torch.device("cuda"):
        layer = nn.Linear(2, 2)
        layer(torch.ones(1, 2)).sum().backward()
    assert on_device(layer.weight, layer.weight.grad)
    torch.set_default_device("cuda")
    try:
        assert on_device(torch.tensor([1, 2])) and torch.get_default_device() == CUDA
    finally:
        torch.set_default_device(None)


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_the_old_types_make_convert_and_recognise_tensors(on_device):
    Float, Long = torch.cuda.FloatTensor, torch.cuda.LongTensor
    made = Float(2, 3).fill_(1), Float(np.ones((2, 3))), Float([[1] * 3] * 2), torch.ones(2, 3).long().type(Float)
    assert on_device(*made, Float(), Long(torch.Size([2])), nn.Linear(1, 1).type(Float).weight)
    for x in made:
        torch.testing.assert_close(x.cpu(), torch.ones(2, 3))
    assert isinstance(x, Float) and not isinstance(x, Long) and not isinstance(x.cpu(), Float)
    assert rand(2).type(x.long().type()).type() == "torch.cuda.LongTensor" and not x.type("torch.FloatTensor").is_cuda
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        assert on_device(torch.Tensor([1.0]), torch.zeros(2), nn.Parameter(torch.Tensor(2)))
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.Tensor([1.0]).is_cpu and torch.zeros(2).is_cpu


def test_subclasses_modes_and_lazy_modules_work(on_device):
    class Image(torch.Tensor):
        @property
        def device(self):
            return super().device

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    image = rand(4).as_subclass(Image).cuda()
    assert image.device == CUDA and image.is_cuda
    with Watching():
        assert image.get_device() == 0
        assert image[1:].digamma().tolist() == pytest.approx(rand(4)[1:].digamma().tolist(), rel=1e-4)
    assert on_device(nn.LazyLinear(2).cuda()(rand(1, 3).cuda()))
    packed = nn.utils.rnn.pack_sequence([rand(2, 3)]).cuda(0)
    assert packed.is_cuda and on_device(nn.GRU(3, 2).cuda()(packed)[1])


def test_a_cuda_generator_repeats_its_draws(on_device):
    generator = torch.Generator("cuda").manual_seed(1)
    twin = copy.deepcopy(generator)
    first, second = (torch.randn(4, device="cuda", generator=each) for each in (generator, twin))
    assert generator.device == CUDA and isinstance(generator, torch.Generator) and on_device(first)
    assert torch.equal(first, second) and (torch.Generator | None) == (type(torch.default_generator) | None)


def test_the_random_state_is_seeded_saved_and_taken_from_a_real_gpu():
    def draws():
        return torch.rand(4, device="cuda").tolist()

    torch.cuda.manual_seed(1)
    state, first = torch.cuda.random.get_rng_state(), draws()
    torch.cuda.set_rng_state(state)
    assert draws() == first != draws()
    torch.cuda.default_generators[0].manual_seed(1)
    with torch.random.fork_rng(devices=[0], device_type="cuda"):
        assert draws() == first
    assert draws() == first
    foreign = [torch.arange(16, dtype=torch.uint8)] * 8
    assert (torch.cuda.set_rng_state_all(foreign), draws()) == (torch.cuda.set_rng_state_all(foreign), draws())


def test_seeding_cuda_leaves_the_cpus_generator_alone():
    torch.manual_seed(0)
    before = torch.get_rng_state()
    for change in (
        lambda: torch.cuda.manual_seed(1),
        lambda: torch.cuda.manual_seed_all(2),
        lambda: torch.cuda.default_generators[0].manual_seed(3),
        lambda: torch.cuda.set_rng_state(torch.arange(16, dtype=torch.uint8)),
        torch.cuda.seed,
        torch.cuda.seed_all,
    ):
        change()
        state = torch.cuda.get_rng_state()
        with torch.random.fork_rng():
            first = torch.rand(4, device="cuda")
        assert torch.equal(torch.cuda.get_rng_state(), state)
        assert torch.equal(torch.rand(4, device="cuda", generator=torch.cuda.default_generators[0]), first)
        assert torch.equal(torch.get_rng_state(), before) and torch.initial_seed() == 0


def test_a_generator_returns_to_an_offset_that_it_gave():
    generator = torch.Generator("cuda").manual_seed(1)
    offsets, draws = zip(
        *((generator.get_offset(), torch.rand(4, device="cuda", generator=generator).tolist()) for _ in range(2)),
        strict=True,
    )
    assert offsets[0] == offsets[1] % 4 == 0 and draws[0] != draws[1]
    for offset, want in zip(offsets[::-1], draws[::-1], strict=True):
        assert torch.rand(4, device="cuda", generator=generator.set_offset(offset)).tolist() == want
    with pytest.raises(RuntimeError, match="only 0 or a result of get_offset"):
        generator.set_offset(8)


def test_a_loaders_worker_may_seed_cuda():
    torch.ones(1, device="cuda")
    loader = torch.utils.data.DataLoader([7], num_workers=1, worker_init_fn=seed_everything, pin_memory=True)
    assert [batch.item() for batch in loader] == [7]


def seed_everything(worker):
    torch.cuda.manual_seed_all(worker)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())


def test_capabilities_lead_libraries_to_what_works(backend):
    assert is_available() and torch.cuda.device_count() == 1 and torch.get_device_module() is torch.cuda
    assert torch.cuda.get_device_name() == torch.cuda.get_device_properties("cuda").name == backend.adapters()[0]
    assert not torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability() == (7, 0)
    assert torch.cuda.get_device_name(torch.cuda.device(0)) == backend.adapters()[0]
    assert torch.empty(2, pin_memory=True).is_pinned() and rand(2).pin_memory().is_pinned()
    q = rand(1, 2, 4, 8)
    only_flash = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)
    with torch.backends.cudnn.flags(benchmark=True), torch.cuda.nvtx.range("step"), only_flash:
        got = F.scaled_dot_product_attention(*[q.cuda()] * 3)
    torch.testing.assert_close(got.cpu(), F.scaled_dot_product_attention(q, q, q))


def declared_fields(kind):
    """The attributes that this torch's type stubs give a class of `torch._C`."""
    tree = ast.parse((Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text(encoding="utf-8"))
    (body,) = (node.body for node in tree.body if getattr(node, "name", None) == kind)
    names = {node.target.id if isinstance(node, ast.AnnAssign) else node.name for node in body}
    return {name for name in names if not name.startswith("_") and "ipc" not in name}


def test_properties_streams_and_events_have_every_field_that_torch_declares():
    properties, stream = torch.cuda.get_device_properties(0), torch.cuda.current_stream()
    kinds = {"_CudaDeviceProperties": properties, "_CudaStreamBase": stream, "_CudaEventBase": stream.record_event()}
    kinds |= {"Stream": torch.Stream("cuda"), "Event": torch.Event("cuda")}
    assert [name for kind, value in kinds.items() for name in declared_fields(kind) if not hasattr(value, name)] == []
    assert properties.memory_clock_rate * properties.memory_bus_width > 0 and kinds["_CudaEventBase"].device == CUDA


def test_the_generic_streams_and_events_are_cudas():
    start, end = torch.Event(enable_timing=True), torch.Event(device=CUDA, enable_timing=True, blocking=True)
    with torch.Stream() as stream:
        start.record()
        end.record(stream)
    assert start.elapsed_time(end) > 0 and stream == torch.cuda.current_stream() and stream.device == CUDA
    assert torch.Stream("cpu").device.type == "cpu" and isinstance(torch.Stream("cpu"), torch.Stream)


def test_the_runtime_and_the_allocator_answer_on_any_build_of_torch():
    x, runtime = rand(4), torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(x.data_ptr(), x.nbytes, 1))
    assert runtime.cudaHostUnregister(x.data_ptr()) == runtime.cudaError.success == 0
    torch.cuda.memory._set_allocator_settings("expandable_segments:True")
    assert torch.cuda.memory_snapshot() == [] and "allocated" in torch.cuda.memory_summary(None, True)
    assert int(torch.version.cuda.split(".")[0]) >= 12 and torch.backends.cudnn.version() >= 9000
    with pytest.raises(RuntimeError, match="Only dense CPU tensors can be pinned"):
        torch.zeros(2, device="cuda", pin_memory=True)


@pytest.mark.parametrize(("visible", "count"), [("-1", 0), ("", 0), ("NoDevFiles", 0), ("0", 1), ("3,2", 1)])
def test_cuda_visible_devices_hides_the_device_until_its_first_use(visible, count, monkeypatch):
    with autoshim.enable(as_cuda=True, report=False):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        torch.manual_seed(0)
        assert (torch.cuda.is_available(), torch.cuda.device_count()) == (bool(count), count)
        with contextlib.nullcontext() if count else pytest.raises(RuntimeError, match="No CUDA GPUs are available"):
            rand(1).cuda()
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
        assert torch.cuda.device_count() == count
        monkeypatch.undo()


@pytest.mark.directml
def test_triton_is_hidden_until_disable():
    autoshim.disable()
    is_installed = importlib.util.find_spec("triton") is not None
    autoshim.enable(as_cuda=True, report=False)
    assert importlib.util.find_spec("triton") is None and is_installed == (sys.platform == "linux")
    with pytest.raises(ImportError):
        importlib.import_module("triton")


@pytest.mark.vulkan
def test_the_accelerator_is_cuda(on_device):
    accelerator = torch.accelerator.current_accelerator()
    x = torch.ones(1000, device=accelerator)
    torch.accelerator.synchronize(accelerator)
    assert accelerator.type == "cuda" and on_device(x) and torch.accelerator.memory_allocated() >= 4000


def test_a_prefetcher_with_a_side_stream_works(on_device):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = rand(3).pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(stream)
    x.record_stream(torch.cuda.current_stream())
    with torch.cuda.device_of(x):
        assert stream.device == x.device and torch.equal(x.to("cpu", non_blocking=True), rand(3))


def test_autocast_and_custom_fwd_cast_as_on_cuda():
    seen = []

    class Doubling(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append((x.dtype, torch.is_autocast_enabled()))
            return x * 2

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            return gradient * 2

    x = rand(2, 2).cuda().requires_grad_()
    with torch.autocast(x.device.type):
        y = x @ x
        seen.append((torch.get_autocast_gpu_dtype(), torch.is_autocast_enabled("cuda")))
        z = Doubling.apply(y)
        with torch.cuda.amp.autocast(enabled=False):
            assert (x @ x).dtype == torch.float32
    z.sum().backward()
    assert y.dtype == torch.float16 and seen == [(torch.float16, True), (torch.float32, False)]
    assert torch.amp.GradScaler().is_enabled() and torch.amp.GradScaler("cuda").is_enabled()


@pytest.mark.filterwarnings("ignore:torchvulkan")
def test_autocast_to_bfloat16_casts():
    x = rand(2, 2).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        y = x @ x
    torch.testing.assert_close(y.cpu(), rand(2, 2).bfloat16() @ rand(2, 2).bfloat16())


def test_a_scaled_step_stays_on_the_device():
    weight, scaler = torch.ones(2, device="cuda", requires_grad=True), torch.amp.GradScaler()
    scaler.scale((weight * 3).sum()).backward()
    with autoshim.profile(max_cpu_calls=0):
        scaler.step(torch.optim.SGD([weight], lr=1))
        scaler.update()
    assert weight.tolist() == [-2, -2]


def test_a_model_that_holds_one_of_torchs_functions_is_copied_and_pickled(on_device):
    layer = nn.Identity()
    layer.noise = torch.randn
    assert on_device(
        *(twin.noise(1, device="cuda") for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))))
    )


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def as_from_a_gpu(file, index):
    """The archive that a CUDA machine writes differs from the CPU's only in the tag of each storage."""
    retagged = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(retagged, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:%d" % index))
    retagged.seek(0)
    return retagged


@pytest.mark.parametrize("origin", ["here", "old format", "cuda:0", "cuda:3"])
def test_a_checkpoint_goes_where_map_location_says(origin, on_device):
    def load(map_location):
        x = rand(4) if origin.startswith("cuda") else rand(4).cuda()
        file = saved([x, x[1:]], _use_new_zipfile_serialization=origin != "old format")
        file = as_from_a_gpu(file, int(origin[-1])) if x.is_cpu else file
        whole, view = torch.load(file, map_location, weights_only=True)
        view.zero_()
        assert whole.tolist() == [rand(4)[0].item(), 0, 0, 0]
        return whole

    assert on_device(*map(load, [None, "cuda", CUDA, lambda storage, _: storage.cuda(), {"cuda:3": "cuda:0"}]))
    assert all(load(where).is_cpu for where in ["cpu", lambda storage, _: storage, {"cuda:0": "cpu", "cuda:3": "cpu"}])


def test_what_is_saved_loads_with_no_backend(tmp_path, on_device):
    layer = nn.Linear(2, 2).cuda()
    torch.save({"model": layer, "state": layer.state_dict(), "rng": torch.cuda.get_rng_state()}, tmp_path / "a.pt")
    torch.jit.save(torch.jit.script(layer), tmp_path / "b.pt")
    assert on_device(torch.jit.load(tmp_path / "b.pt").weight, pickle.loads(pickle.dumps(layer)).weight)
    assert on_device(copy.deepcopy(layer).weight)
    source = (
        "import sys, torch; a, b = torch.load('a.pt', weights_only=False), torch.jit.load('b.pt');"
        "print(a['model'].bias.tolist(), b.bias.tolist(), 'autoshim' in sys.modules)"
    )
    finished = python("-I", "-c", source, cwd=tmp_path, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert finished.stdout == f"{layer.bias.tolist()} {layer.bias.tolist()} False\n", finished.stderr


def test_safetensors_load_onto_cuda(tmp_path, on_device):
    from safetensors.torch import load_file, save_file

    save_file({"x": rand(3).cuda()}, tmp_path / "x.safetensors")
    for name in ("cuda", "cuda:0", 0):
        x = load_file(tmp_path / "x.safetensors", device=name)["x"]
        assert on_device(x) and torch.equal(x.cpu(), rand(3))


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, x):
        moved = x.to("cuda:0") * torch.ones(2).to("cuda:0") * torch.ones_like(x, device="cuda:0")
        return moved * self.scale + torch.ones(2, device="cuda") + torch.tensor(1.0, device=torch.device("cuda:0"))


def test_torchscript_from_a_gpu_runs(on_device):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(Shifted()), file)
    model = torch.jit.load(as_from_a_gpu(file, 0))
    assert on_device(model.scale) and model(torch.ones(2).cuda()).tolist() == [3, 3]
    assert on_device(torch.ops.aten.arange(3, device=CUDA), torch.ops.aten._to_copy(model.scale, device=CUDA))


def test_data_parallel_and_nccl_use_the_one_device(on_device, monkeypatch, tmp_path):
    layer, x = nn.Linear(3, 2), rand(4, 3)
    want = layer(x)
    results = [nn.DataParallel(layer, device_ids=[0, 1, 2]).cuda()(x), nn.parallel.data_parallel(layer, x, range(2))]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.FileStore(str(tmp_path / "store")), rank=0, world_size=1, device_id=CUDA)
    try:
        results.append(nn.parallel.DistributedDataParallel(layer, [0], 0)(x))
        dist.barrier(device_ids=[0])
    finally:
        dist.destroy_process_group()
    assert on_device(*results)
    torch.testing.assert_close(results, [want] * 3, check_device=False)


def test_compile_runs_a_training_model_as_it_is_and_says_so_once(on_device):
    layer, x = nn.Linear(3, 2).cuda(), rand(4, 3).cuda()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model, function = torch.compile(layer, fullgraph=True), torch.compile(mode="max-autotune")(torch.tanh)
        assert torch.equal(function(model(x)), layer(x).tanh()) and model._orig_mod is layer
    assert sum("uncompiled" in str(each.message) for each in said) == 1


def test_what_needs_a_real_gpu_is_refused_by_name():
    from torch.utils.cpp_extension import load_inline

    calls = {
        "A CUDA graph": torch.cuda.CUDAGraph,
        "The CUDA extension 'fused'": lambda: load_inline("fused", "", cuda_sources="__global__ void f() {}"),
        "A compiled CUDA kernel": lambda: torch._C._cuda_getCurrentRawStream(0),
        "torch.cuda.utilization": torch.cuda.utilization,
        "goes to CUDA itself": torch.cuda.current_blas_handle,
    }
    for message, call in calls.items():
        with pytest.raises(autoshim.AutoshimError, match=f"{message}.* needs a real NVIDIA GPU"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"as_cuda": "directlm"}, "looked for directlm"),
        ({"as_cuda": "mps"}, "PyTorch's own"),
        ({"as_cuda": "directml:x"}, "must be a device's index"),
        ({"as_cuda": 1}, "must be True, False or"),
        ({"as_cuda": True, "devices": ["cuda"]}, "Give only one"),
    ],
)
def test_a_wrong_choice_is_refused_and_changes_nothing(options, message):
    with pytest.raises(autoshim.AutoshimError, match=message):
        autoshim.enable(**options)
    assert torch.cuda.is_available()


def test_an_adapter_that_is_not_there_is_refused_at_its_first_use(backend):
    with autoshim.enable(as_cuda=f"{backend}:9", report=False), pytest.raises(RuntimeError, match="has no device 9"):
        rand(1).cuda()


def test_a_child_process_inherits_it():
    assert python("-c", "import torch; print(torch.ones(1).cuda().device)").stdout == "cuda:0\n"


def test_disabling_restores_everything(device, monkeypatch):
    autoshim.disable()
    library = types.ModuleType("library")
    library.zeros = torch.zeros
    monkeypatch.setitem(sys.modules, "library", library)
    owners = torch, torch.cuda, torch.cuda.random, torch.Tensor, nn.Module, torch.autocast, dist, torch.jit, library
    before = [dict(vars(owner)) for owner in owners]
    with autoshim.enable(as_cuda=True, report=False):
        x, kept = library.zeros(1, device="cuda"), torch.cuda.is_available
    for owner, old in zip(owners, before, strict=True):
        assert [name for name, value in vars(owner).items() if old.get(name, owner) is not value] == []
    assert x.device == device and not x.is_cuda and kept() == torch.cuda.is_available()
    autoshim.enable(as_cuda=True, report=False)
