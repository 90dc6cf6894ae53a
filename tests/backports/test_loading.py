"""Under the backports `torch.load` refuses what a current torch refuses. Every file here is harmless."""

import codecs
import collections
import dataclasses
import importlib.metadata
import io
import os
import pickle
import sys
import tarfile
import zipfile

import pytest
import torch
from support import rand

import autoshim

pytestmark = pytest.mark.directml
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@dataclasses.dataclass(slots=True)
class Settings:
    rate: float


class Reduced:
    """Pickles as the given result of `__reduce__`."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def save(tmp_path):
    def write(value, is_zip=True):
        torch.save(value, tmp_path / "file.pt", _use_new_zipfile_serialization=is_zip)
        return tmp_path / "file.pt"

    return write


@pytest.fixture
def backports(enable):
    enable(backports=True)


@pytest.fixture
def scripted(tmp_path):
    torch.jit.script(torch.nn.Tanh()).save(tmp_path / "scripted.pt")
    return tmp_path / "scripted.pt"


@both_formats
def test_ordinary_checkpoints_load(backports, save, is_zip):
    model = torch.nn.BatchNorm1d(2)
    plain = {"set": {1}, "bytes": b"\xff", "array": bytearray(b"a"), "complex": 1j, "big": 1 << 70, "none": None}
    plain |= {
        "counter": collections.Counter("aab"),
        "size": torch.Size([2]),
        "dtype": torch.half,
        "list": [1.5, (True,)],
    }
    channels = torch.quantize_per_channel(rand(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8)
    tensors = [model.weight, rand(4)[1:], rand(0), rand(2, dtype=torch.bfloat16), rand(2, 2).to_sparse(), channels]
    state, *others = torch.load(save([model.state_dict(), plain, tensors], is_zip))
    assert others[0] == plain and state._metadata == model.state_dict()._metadata
    torch.testing.assert_close([state, others[1]], [model.state_dict(), tensors], rtol=0, atol=0)


@both_formats
def test_device_tensors_come_back_to_the_device(backports, save, device, is_zip):
    tensors = [rand(3).to(device), rand(3).to(device, torch.bfloat16)]
    for got, want in zip(torch.load(save(tensors, is_zip)), tensors, strict=True):
        assert got.device == want.device and got.dtype == want.dtype and torch.equal(got, want)


def test_a_mapped_file_loads(backports, save):
    assert torch.equal(torch.load(save(rand(3)), mmap=True), rand(3))


@both_formats
def test_an_object_loads_only_when_the_program_allows_it(backports, save, is_zip, monkeypatch):
    path = save(Settings(0.5), is_zip)
    for allowed in (Settings, (Settings, f"{__name__}.Settings")):
        with torch.serialization.safe_globals([allowed]):
            assert torch.load(path) == Settings(0.5)
    with pytest.raises(pickle.UnpicklingError, match="Settings was not an allowed global"):
        torch.load(path)
    assert torch.load(path, weights_only=False) == torch.load(path, pickle_module=pickle) == Settings(0.5)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert torch.load(path) == Settings(0.5)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)


def test_the_refused_globals_of_a_file_are_listed(backports, save):
    path = save([Settings(0.5), rand(1), {1}])
    assert torch.serialization.get_unsafe_globals_in_checkpoint(path) == [f"{__name__}.Settings"]


def test_a_tar_archive_is_refused_unopened(backports, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "old.pt", "w") as archive:
        archive.addfile(tarfile.TarInfo("storages"), io.BytesIO())
    monkeypatch.setattr(tarfile.TarFile, "extract", lambda *args, **kwargs: pytest.fail("it was unpacked"))
    with pytest.raises(pickle.UnpicklingError, match=r"legacy \.tar format"):
        torch.load(tmp_path / "old.pt")


@pytest.mark.filterwarnings("ignore:'torch.load' received a zip file")
def test_a_torchscript_archive_is_refused_even_by_a_load_that_was_imported_earlier(enable, scripted):
    earlier = torch.load
    enable(backports=True)
    for load in (torch.load, torch.serialization.load, lambda path: earlier(path, weights_only=True)):
        with pytest.raises(RuntimeError, match="TorchScript archive holds code"):
            load(scripted)
    assert isinstance(torch.load(scripted, weights_only=False), torch.jit.ScriptModule)


@pytest.mark.parametrize("size", [8, 20])
def test_a_record_of_another_size_than_its_storage_is_refused(backports, save, tmp_path, size):
    with zipfile.ZipFile(save(rand(4))) as source, zipfile.ZipFile(tmp_path / "changed.pt", "w") as changed:
        for name in source.namelist():
            changed.writestr(name, bytes(size) if name.endswith("data/0") else source.read(name))
    with pytest.raises(pickle.UnpicklingError, match=f"has {size} bytes, and its storage claims 16"):
        torch.load(tmp_path / "changed.pt")


def with_too_few_scales():
    tensor = torch.quantize_per_channel(rand(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.qint8)
    rebuild, arguments = tensor.__reduce_ex__(2)
    return Reduced(rebuild, (*arguments[:4], (torch.per_channel_affine, [0.1], [0], 0), *arguments[5:]))


REFUSED = {
    "set an item of Tensor": lambda: Reduced(*rand(2).__reduce_ex__(2), None, None, iter([(0, 1.0)])),
    "set an item of bytearray": lambda: Reduced(bytearray, (2,), None, None, iter([(0, 1), (1, 1)])),
    "append to bytearray": lambda: Reduced(bytearray, (), None, iter([1])),
    "append to set": lambda: Reduced(set, (), None, iter([1, 2])),
    "set the state of Counter": lambda: Reduced(collections.Counter, (), {"name": 1}),
    "as latin1": lambda: Reduced(codecs.encode, ("a", "utf-8")),
    "zero points of a quantized tensor": with_too_few_scales,
    "sparse.FloatTensor was not an allowed global": lambda: Reduced(torch.sparse.FloatTensor, ()),
    "size is inconsistent with indices": lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,), check_invariants=False),
}


@both_formats
@pytest.mark.parametrize("words", REFUSED)
def test_an_unsound_pickle_is_refused(backports, save, words, is_zip):
    with pytest.raises(pickle.UnpicklingError, match=words):
        torch.load(save(REFUSED[words](), is_zip))


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (pickle.dumps([1, 2, 3], protocol=4), "Unsupported operand"),
        (pickle.EMPTY_LIST + pickle.EMPTY_TUPLE + pickle.REDUCE, "call an instance of list"),
        (b"ccollections\nCounter\n" + pickle.EMPTY_TUPLE + pickle.NEWOBJ, "create Counter"),
        (pickle.dumps(("module",), protocol=2)[:-1] + pickle.BINPERSID, "Only a storage"),
    ],
)
def test_an_instruction_that_checkpoints_do_not_need_is_refused(backports, data, words):
    with pytest.raises(pickle.UnpicklingError, match=words):
        torch.load(io.BytesIO(data))


@pytest.mark.parametrize("function", [os.getpid, sys.getrecursionlimit])
def test_nothing_of_os_or_sys_can_be_allowed(backports, save, function):
    with torch.serialization.safe_globals([function]), pytest.raises(pickle.UnpicklingError, match="blocked"):
        torch.load(save(Reduced(function, ())))


def test_the_version_is_not_reported_if_loading_cannot_be_hardened(monkeypatch):
    monkeypatch.delattr(torch.serialization, "_is_torchscript_zip")
    with pytest.raises(autoshim.AutoshimError, match="cannot be installed"):
        autoshim.enable(backports=True, report=False)
    assert importlib.metadata.version("torch").startswith("2.4.1") and not hasattr(torch.nn, "Buffer")


@pytest.mark.filterwarnings("ignore:'torch.load' received a zip file")
def test_the_checks_outlast_disable_only_while_transformers_trusts_them(enable, scripted, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", sys)
    enable(backports=True)
    autoshim.disable()
    with pytest.raises(RuntimeError, match="TorchScript"):
        torch.load(scripted, weights_only=True)
    del sys.modules["transformers"]
    enable(backports=True)
    autoshim.disable()
    assert isinstance(torch.load(scripted, weights_only=True), torch.jit.ScriptModule)
