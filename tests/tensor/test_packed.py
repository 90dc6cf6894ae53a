"""bfloat16 and float8 weights, which keep their own bits on the device and are widened for each use."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_as_cpu, device_traffic, python, rand, routes, script, with_gradients
from torch import nn

import autoshim
from autoshim.tensor import packed_ops, shim

pytestmark = pytest.mark.usefixtures("stand_ins")

BF16, FLOAT8 = torch.bfloat16, torch.float8_e4m3fn
EXACT = {"rtol": 0, "atol": 0}
NARROW = [BF16, FLOAT8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def every_pattern(dtype):
    return torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)


def bytes_per_element(tensor):
    return shim.unwrapped(tensor).itemsize


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_bit_pattern_survives_upload_use_and_download(device, dtype):
    values = every_pattern(dtype)
    there = values.to(device)
    assert bytes_per_element(there) == dtype.itemsize
    rows = torch.arange(16).flip(0)
    for got, want in [
        (there, values),
        (there.view(16, -1).t().contiguous(), values.view(16, -1).t()),
        (F.embedding(rows.to(device), there.view(16, -1)), bits(values).view(16, -1)[rows]),
        (there.float(), values.float()),
    ]:
        assert bits(got.cpu()).equal(bits(want))
    torch.testing.assert_close(there.half().cpu(), values.half(), equal_nan=True, **EXACT)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_value_can_be_written_on_the_device(device, dtype):
    values = every_pattern(dtype).float()
    values = values[~((values != 0) & (values.abs() < torch.finfo().tiny))]  # A GPU may flush denormals.
    weight, source = torch.empty(len(values), dtype=dtype, device=device), values.to(device)
    with autoshim.profile() as profile:
        weight.copy_(source)
    assert set(routes(profile).values()) == {"cast"}
    assert bytes_per_element(weight) == dtype.itemsize
    torch.testing.assert_close(weight.cpu().float(), values, equal_nan=True, **EXACT)


def loaded(layer, device):
    twin = nn.Linear(4, 3, device="meta").to(layer.weight.dtype).to_empty(device=device)
    twin.load_state_dict(layer.state_dict())
    return twin


def from_a_checkpoint(layer, device):
    file = io.BytesIO()
    torch.save(layer.to(device).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location=device)
    layer.load_state_dict(state, assign=True)
    return layer


ARRIVALS = {
    "to": lambda layer, device: layer.to(device),
    "to with a dtype": lambda layer, device: layer.to(device, dtype=layer.weight.dtype),
    "converted there": lambda layer, device: copy.deepcopy(layer).float().to(device).to(layer.weight.dtype),
    "load_state_dict": loaded,
    "deepcopy": lambda layer, device: copy.deepcopy(layer.to(device)),
    "torch.load": pytest.param(from_a_checkpoint, marks=pytest.mark.directml),
}


@pytest.mark.parametrize("dtype", [BF16, FLOAT8], ids=str)
@pytest.mark.parametrize("arrive", ARRIVALS.values(), ids=ARRIVALS)
def test_a_weight_takes_its_own_bytes_however_it_arrives(device, arrive, dtype):
    layer = nn.Linear(4, 3).to(dtype)
    want = layer.weight.detach().clone()
    weight = arrive(layer, device).weight
    assert (weight.device, bytes_per_element(weight)) == (device, dtype.itemsize)
    assert bits(weight.detach().cpu()).equal(bits(want))


def test_rearranged_weights_and_any_float8_stay_packed(device):
    def compute(weight, x):
        results = torch.stack([weight, weight]), torch.cat([weight.t(), weight.t()]), x.to(FLOAT8), weight.to(FLOAT8)
        assert weight.is_cpu or [bytes_per_element(each) for each in results] == [2, 2, 1, 1]
        return [each.float() for each in results]

    assert_same_as_cpu(device, compute, rand(2, 3, dtype=BF16), rand(4, 2).t(), **EXACT)


def test_a_weight_goes_to_the_meta_device_and_cannot_come_from_it(device):
    weight = rand(3, dtype=BF16).to(device)
    assert weight.to("meta").is_meta and weight.cpu().equal(rand(3, dtype=BF16))
    with pytest.raises(NotImplementedError, match="meta"):
        weight.copy_(torch.empty(3, device="meta"))


@pytest.mark.directml
def test_safetensors_are_loaded_in_their_own_bytes(device, tmp_path):
    import safetensors.torch

    weights = {str(dtype): every_pattern(dtype) for dtype in (BF16, FLOAT8)}
    safetensors.torch.save_file({name: each.to(device) for name, each in weights.items()}, tmp_path / "file")
    for name, got in safetensors.torch.load_file(tmp_path / "file", device=str(device)).items():
        assert bytes_per_element(got) == got.itemsize
        assert bits(got.cpu()).equal(bits(weights[name]))


WRITES = {
    "arithmetic": lambda w, x: w[1:, ::2].mul_(x[1:, ::2]).add_(0.3),
    "a selection": lambda w, x: w.t().clamp_(min=0.3).masked_fill_(x.t() > 0.5, -torch.inf),
    "fill": lambda w, x: (w[1].fill_(0.1), w[:, 2].zero_(), w[2].fill_(x[0, 0])),
    "copy": lambda w, x: (w[0].copy_(x[1] * 3), w[1:].copy_(x[0].float() / 3)),
    "rows": lambda w, x: w.index_copy_(0, torch.tensor([2], device=w.device), x[:1] * 3),
    "a mask": lambda w, x: w.__setitem__(x > 0, 0.7),
    "accumulating": lambda w, x: w.index_put_((torch.tensor([0, 2], device=w.device),), x[:2], accumulate=True),
    "out": lambda w, x: torch.mul(w, x, out=w),
    "a list": lambda w, x: torch._foreach_add_([w[0], w[1]], [x[0], x[1]]),
    "statistics": lambda w, x: F.batch_norm(x * 0 + 2, w[0], w[1], training=True, momentum=0.5),
    "its bits": lambda w, x: w.view(torch.int16)[1].bitwise_and_(0x7F00),
    "its bytes": lambda w, x: w.view(torch.uint8)[1, ::2].zero_(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_reaches_every_alias_and_stays_on_the_device(device, write):
    def compute(weight, x):
        column = weight.detach()[:, 1]
        write(weight, x)
        return column

    with autoshim.profile() as profile:
        assert_same_as_cpu(device, compute, rand(3, 4, dtype=BF16), rand(3, 4, dtype=BF16, seed=1), **EXACT)
    assert not {"cpu", "host"} & set(routes(profile).values())


@pytest.mark.parametrize("start", [0, 1])
def test_an_empty_slice_as_out_grows_within_its_base(device, start):
    def compute(base, x):
        return torch.sum(x, -1, out=base[start:start]), torch.sum(x, -1, out=(wide := base * 1)[start:start]), wide

    assert_same_as_cpu(device, compute, rand(2, 3, dtype=BF16), rand(2, 4, dtype=BF16, seed=1))


def test_any_view_is_widened_as_it_is_seen(device):
    def compute(x):
        views = x.permute(2, 0, 1), x[1:, ::2, 1], x[:, :1].expand(2, 2, 5, 4), x[1, 2, 3], x[:0], x.unfold(2, 2, 1)
        return [
            (view * 2, view.float().add_(1), view.to(FLOAT8).float()) for view in (*views, x.view(2, 1, 3, 1, 2, 2))
        ]

    assert_same_as_cpu(device, compute, rand(2, 3, 4, dtype=BF16), **EXACT)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_shortcuts_of_inference_give_the_cpus_values_views_and_errors(device, mode):
    def compute(x):
        rows, z = torch.tensor([1, 0], device=x.device), x.float() * 1j
        views = x[:, :], x[:, None, :, 1:], x[1, :, :], x[:, ..., :], x[:, :, :], x[:0][:, :]
        views[0][:, 1, :].add_(1)
        sums = x + x[0], x * x.float(), -x[1:], x * torch.tensor(0.3), x + 0.3, z.conj() * z, -z.conj(), x * rows[0]
        for error, misuse in [(IndexError, lambda: x[:, :, :, :]), (RuntimeError, lambda: x + x[:, :2])]:
            with pytest.raises(error):
                misuse()
        return views, sums, x[:, rows, :], x[rows, :], x[:, True], [view.is_inference() for view in views]

    with mode():
        for _ in range(6):  # Also once the plans are replayed.
            assert_same_as_cpu(device, compute, rand(2, 3, 4, dtype=BF16))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_warm_casts_and_copies_are_new_tensors_with_the_cpus_values(device, mode):
    def compute(weight, x):
        sources = weight, weight * 3, weight.t(), x, x[1:]
        results = [each.to(dtype, copy=True) for each in sources for dtype in (BF16, torch.float32, torch.float16)]
        results += [each.clone() for each in sources]
        return [each.mul_(2) for each in results], x.to(FLOAT8).float(), (x * 9).long().to(BF16), (weight * 9).int()

    with mode():
        for seed in range(6):
            assert_same_as_cpu(device, compute, rand(2, 3, dtype=BF16, seed=seed), rand(2, 3, seed=seed), **EXACT)


def test_bytes_can_be_viewed_as_a_narrow_float_on_the_device(device):
    def compute(raw):
        return raw.view(BF16).float(), raw.view(FLOAT8).float()

    with autoshim.profile() as profile:
        assert_same_as_cpu(device, compute, rand(2, 4, dtype=BF16).view(torch.uint8), **EXACT)
    assert not {"cpu", "host"} & set(routes(profile).values())


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w, w[:, 0]),
    "linear of a batch": lambda x, w: F.linear(x.expand(2, -1, -1), w),
    "weight first": lambda x, w: torch.addmm(w[:, :1], w, x.t()),
    "a broadcast addend": lambda x, w: torch.addmm(x[:, :1], x, w.t(), beta=2),
    "batched": lambda x, w: torch.baddbmm(w[:, 0], x[None], w.t()[None]),
    "a vector": lambda x, w: w @ x[0],
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_a_large_weight_is_widened_in_pieces(device, product, monkeypatch, enable, policy_file):
    monkeypatch.setattr(packed_ops, "MAX_WIDENED", 12)
    enable(policy_file.read_text(encoding="utf-8"))  # With no plans from before.
    x, weight = ((rand(rows, 4, seed=rows) * 4).round().to(BF16) for rows in (2, 7))
    with torch.no_grad():
        assert_same_as_cpu(device, product, x, weight, **EXACT)
    assert_same_as_cpu(device, with_gradients(product), x.requires_grad_(), weight.requires_grad_(), rtol=0, atol=0.13)


def test_tied_weights_train_and_stay_packed(device, enable, policy_file):
    enable(policy_file.read_text(encoding="utf-8") + '[[patch]]\nname = "module_to"')  # For `.data =`.

    def trained(place):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)).bfloat16()
        model[1].weight = model[0].weight
        model[0].weight.data = model[0].weight.data.to(place)
        optimizer, ids = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), torch.tensor([1, 3]).to(place)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(ids).float(), ids.flip(0)).backward()
            optimizer.step()
        return model[1].weight

    weight = trained(device)
    assert bytes_per_element(weight) == 2
    torch.testing.assert_close(weight.detach().cpu(), trained("cpu").detach())


def test_float32_storage_is_still_a_choice(device, enable):
    earlier = rand(4, dtype=BF16).to(device)
    enable('[[stand_in]]\ndtype = "bfloat16"\nstore = "float32"')
    later = rand(4, dtype=BF16).to(device)
    assert (bytes_per_element(earlier), bytes_per_element(later)) == (2, 4)
    assert (earlier * later).cpu().equal(rand(4, dtype=BF16) ** 2)


@pytest.mark.directml
def test_the_kernels_of_each_step_are_few(device):
    weight, ids = rand(64, 8, dtype=BF16).to(device), torch.tensor([3]).to(device)
    x = weight[:1] * 2

    def kernels(step):
        step(), step()
        with device_traffic() as traffic:
            step()
        assert traffic["device_to_host_copies"] == traffic["host_to_device_copies"] == 0
        return traffic["dispatches"]

    assert kernels(lambda: x + x) <= 8
    assert kernels(weight.float) <= 2
    assert kernels(lambda: F.linear(x, weight)) <= 11
    assert kernels(lambda: F.embedding(ids, weight)) <= 2  # One is the check of the indices.


@pytest.mark.directml
def test_the_shipped_policy_holds_a_model_in_the_memory_of_its_file(tmp_path):
    source = """
        import autoshim, torch
        autoshim.enable(as_cuda=True, report=False)
        weights = []
        for dtype in torch.bfloat16, torch.float8_e4m3fn:
            before = torch.cuda.memory_allocated()
            weights.append(torch.empty(2**15, 2**12, dtype=dtype).cuda())
            print((torch.cuda.memory_allocated() - before) / weights[-1].nbytes)
        # Widened at once the weight would not fit, nor would a wide copy that was kept for backward.
        x = torch.nn.functional.embedding(torch.tensor([1, 2]).cuda(), weights[0]).requires_grad_()
        torch.nn.functional.linear(x, weights[0]).sum().backward()
    """
    done = python(script(tmp_path, source), env={"SOFTDML_DRY": "1", "SOFTDML_MEMORY_MB": "1300"})
    assert done.returncode == 0, done.stderr
    assert [1 <= float(ratio) <= 1.05 for ratio in done.stdout.split()] == [True, True]
