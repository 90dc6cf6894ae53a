"""Saving, loading and copying device tensors."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from support import python, rand
from torch import nn

pytestmark = [pytest.mark.directml, pytest.mark.usefixtures("shimmed")]
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(value, zipped=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    return file


def assortment(place):
    matrix = rand(3, 4).to(place)
    return {
        "matrix": matrix,
        "row": matrix[1],
        "transposed": matrix.t(),
        "expanded": rand(3).to(place).expand(2, 3),
        "wide integers": torch.tensor([2**60 + 1, -3]).to(place),
        "half": rand(2, dtype=torch.float16).to(place),
        "mask": rand(5, dtype=torch.bool).to(place),
        "scalar": torch.tensor(1.5).to(place),
        "empty": torch.empty(0, 2).to(place),
        "parameter": nn.Parameter(rand(2).to(place)),
        "leaf": rand(2).to(place).requires_grad_(),
    }


def assert_is_assortment(tensors, place):
    for name, want in assortment("cpu").items():
        got = tensors[name]
        assert (type(got), got.requires_grad, got.device.type) == (type(want), want.requires_grad, place), name
        torch.testing.assert_close(got.detach().cpu(), want.detach(), rtol=0, atol=0)


def assert_shares_memory(tensors):
    tensors["row"].fill_(7)
    assert tensors["matrix"].cpu()[1].tolist() == tensors["transposed"].cpu()[:, 1].tolist() == [7] * 4


@both_formats
@pytest.mark.parametrize("weights_only", [True, False])
def test_tensors_come_back_on_the_device_and_share_what_they_shared(device, zipped, weights_only):
    loaded = torch.load(saved(assortment(device), zipped), weights_only=weights_only)
    assert_is_assortment(loaded, device.type)
    assert_shares_memory(loaded)


MAP_LOCATIONS = {
    "device": lambda source, target: target,
    "string": lambda source, target: str(target),
    "type": lambda source, target: target.type,
    "dict": lambda source, target: {str(source): str(target)},
    "callable": lambda source, target: lambda storage, _: storage.to(device=target),
}


@both_formats
@pytest.mark.parametrize("form", MAP_LOCATIONS)
@pytest.mark.parametrize("direction", ["up", "down"])
def test_map_location_takes_every_form(device, zipped, form, direction):
    source, target = (torch.device("cpu"), device) if direction == "up" else (device, torch.device("cpu"))
    file = saved(assortment(source), zipped)
    loaded = torch.load(file, map_location=MAP_LOCATIONS[form](source, target), weights_only=True)
    assert_is_assortment(loaded, target.type)
    assert_shares_memory(loaded)


def test_each_tensor_returns_to_where_it_was(device):
    loaded = torch.load(saved([rand(2), rand(2).to(device)]), weights_only=True)
    assert [tensor.device.type for tensor in loaded] == ["cpu", device.type]


@pytest.mark.parametrize("by_dict", [True, False])
def test_a_checkpoint_can_be_mapped_to_a_third_device(device, by_dict):
    map_location = {str(device): "meta"} if by_dict else "meta"
    assert torch.load(saved(rand(2).to(device)), map_location=map_location, weights_only=True).is_meta


def test_a_checkpoint_can_be_memory_mapped(device, tmp_path):
    torch.save(assortment(device), tmp_path / "weights.pt")
    assert_is_assortment(torch.load(str(tmp_path / "weights.pt"), mmap=True, weights_only=True), device.type)


def test_an_adapter_that_is_not_there_is_named(device):
    with pytest.raises(RuntimeError, match="device 9 but"):
        torch.load(saved(rand(2)), map_location=f"{device.type}:9", weights_only=False)


def test_shared_memory_is_written_once(device):
    weight = rand(100, 100).to(device)
    assert len(saved([weight, weight.detach(), weight.t()]).getvalue()) < 1.1 * weight.nbytes


def test_a_checkpoint_loads_without_autoshim_or_the_backend(device, tmp_path):
    torch.save({"device": assortment(device), "cpu": assortment("cpu")}, tmp_path / "weights.pt")
    check = """
import sys, torch
sys.modules.update(autoshim=None, torch_directml=None)
loaded = torch.load("weights.pt", weights_only=True)
torch.testing.assert_close(loaded["device"], loaded["cpu"], rtol=0, atol=0)
"""
    finished = python("-c", check, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr


COPIERS = {
    "torch.save": lambda value: torch.load(saved(value), weights_only=False),
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("copier", COPIERS)
def test_a_whole_module_is_copied_with_its_ties_and_attributes(device, copier):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).eval()
    model[2].weight = model[0].weight
    want = model(rand(4, 3))
    model.to(device)[1].running_mean.label = "mean"
    twin = COPIERS[copier](model)
    nn.init.zeros_(model[0].weight)
    assert twin[0].weight is twin[2].weight
    assert twin[1].running_mean.label == "mean"
    torch.testing.assert_close(twin(rand(4, 3).to(device)).cpu(), want)


def test_pickle_round_trips_every_kind_of_tensor(device):
    assert_is_assortment(COPIERS["pickle"](assortment(device)), device.type)


def test_deep_copies_share_memory_with_each_other_but_not_with_the_originals(device):
    originals = assortment(device)
    copies = copy.deepcopy(originals)
    assert_is_assortment(copies, device.type)
    assert_shares_memory(copies)
    assert_is_assortment(originals, device.type)


def test_addresses_and_sizes_relate_as_on_the_cpu(device):
    def facts(place):
        matrix, other = rand(3, 4).to(place), rand(3, 4).to(place)
        views = [matrix, matrix.detach(), nn.Parameter(matrix), matrix[:1], matrix[1:], matrix[1:][1, 2:], matrix.t()]
        start = matrix.untyped_storage().data_ptr()
        assert {view.untyped_storage().data_ptr() for view in views} == {start}
        assert not matrix.is_shared()
        assert abs(other.data_ptr() - start) >= matrix.nbytes
        assert matrix[:0].data_ptr() == 0
        views += [rand(3, dtype=torch.float16).to(place), rand(5, dtype=torch.bool).to(place)[1:3]]
        return [
            (view.data_ptr() - view.storage().data_ptr(), view.untyped_storage().nbytes(), view.storage().size())
            for view in views
        ]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        assert facts(device) == facts("cpu")


def test_safetensors_saves_tied_weights_once_and_loads_onto_the_device(device, tmp_path):
    from safetensors.torch import load_file, load_model, save_model

    def tied():
        model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
        model[1].weight = model[0].weight
        return model.to(device)

    first, second, path = tied(), tied(), str(tmp_path / "model.safetensors")
    save_model(first, path)
    assert {name: tensor.device for name, tensor in load_file(path, str(device)).items()} == {"0.weight": device}
    assert load_file(path, device.index)["0.weight"].device == device
    load_model(second, path, device=str(device))
    torch.testing.assert_close(second[1].weight.cpu(), first[1].weight.cpu())


def test_safetensors_reads_slices_onto_the_device(device, tmp_path):
    import safetensors.torch

    safetensors.torch.save_file({"x": rand(4, 3)}, tmp_path / "x.safetensors", metadata={"format": "pt"})
    with safetensors.safe_open(tmp_path / "x.safetensors", "pt", device) as file:
        assert (file.keys(), file.metadata(), file.get_slice("x").get_shape()) == (["x"], {"format": "pt"}, [4, 3])
        rows = file.get_slice("x")[1:3]
    assert rows.device == device
    torch.testing.assert_close(rows.cpu(), rand(4, 3)[1:3])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_a_sparse_tensor_comes_back_on_the_device(device, layout):
    want = rand(3, 4).relu().to_sparse(layout=layout)
    for file, map_location in [(saved(want.to(device)), None), (saved(want), device)]:
        got = torch.load(file, map_location, weights_only=True)
        assert got.device == device
        torch.testing.assert_close(got.cpu(), want)
    with pytest.raises(RuntimeError, match='map_location="cpu"'):
        torch.load(saved(want, zipped=False), device, weights_only=False)


def test_torchscript_is_saved_from_the_device_and_loaded_onto_it(device):
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * constant + 1

    constant, file = rand(2), io.BytesIO()
    reference = Scaled(3, 2)
    want = reference(rand(4, 3))
    on_device = torch.jit.trace(nn.Sequential(reference), rand(4, 3)).to(device)
    torch.jit.save(on_device, file)
    assert all(parameter.device == device for parameter in on_device.parameters())
    loaded = torch.jit.load(io.BytesIO(file.getvalue()), device)
    torch.testing.assert_close(loaded(rand(4, 3).to(device)).cpu(), want)
