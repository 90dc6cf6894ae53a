"""complex64 stand-ins, as pairs on the device and on the host."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_as_cpu, device_traffic, rand, routes, with_gradients
from torch import nn

import autoshim

POLICY = """
[[stand_in]]
dtype = "complex64"
store = "{}"

[[stand_in]]
dtype = "complex"
store = "host"

[[patch]]
name = "loading"
"""

on_the_device = pytest.mark.parametrize("store", ["float32"], indirect=True)


@pytest.fixture(scope="module", params=["float32", "host"], autouse=True)
def store(request, tmp_path_factory, device):
    path = tmp_path_factory.mktemp("policy") / "complex.toml"
    path.write_text(POLICY.format(request.param), encoding="utf-8")
    with autoshim.enable(path, devices=[device], report=False):
        yield


def complex_rand(*shape, seed=0):
    return torch.complex(rand(*shape, seed=seed), rand(*shape, seed=seed + 1))


def test_an_ordinary_result_is_a_plain_tensor(device):
    z = complex_rand(3).to(device)
    assert [type(result) for result in (z.abs(), z == z, z.real + 1)] == [torch.Tensor] * 3


def test_the_conjugate_and_negative_bits_count(device):
    def compute(z):
        lazy = z.conj()
        assert lazy.is_conj()
        assert lazy.imag.is_neg()
        return lazy * z, lazy.imag + 1, z @ z.mH, torch.linalg.pinv(z), lazy.clone(), z.clone().conj().mul_(2j)

    assert_same_as_cpu(device, compute, complex_rand(3, 3), rtol=1e-4, atol=1e-4)


def test_writes_to_the_parts_reach_the_whole(device):
    def compute(z, x):
        z.real.mul_(x)
        z.imag = x
        torch.view_as_real(z)[0, 1] = 5

    assert_same_as_cpu(device, compute, complex_rand(3), rand(3))


def test_a_complex_view_and_its_real_base_see_each_others_writes(device):
    def compute(pairs):
        z = torch.view_as_complex(pairs)
        z[1:].mul_(1j)
        seen = pairs.clone()
        pairs.data[0] += 3
        return z, seen

    assert_same_as_cpu(device, compute, rand(3, 2))


def test_gradients_flow_through_complex_tensors(device):
    def compute(x, angles):
        turned = torch.view_as_complex(x.reshape(2, 4, 2)) * torch.polar(torch.ones_like(angles), angles)
        spectrum = torch.fft.rfft(torch.view_as_real(turned).flatten(1))
        spectrum[:, 1] *= 2
        return torch.fft.irfft(spectrum.conj()) + spectrum.abs().sum() + spectrum.imag[:, :1]

    inputs = rand(2, 8).requires_grad_(), rand(4, seed=1).requires_grad_()
    assert_same_as_cpu(device, with_gradients(compute), *inputs, rtol=1e-4, atol=1e-4)


def test_a_complex_parameter_trains(device):
    def train(weight):
        weight = nn.Parameter(weight)
        optimizer = torch.optim.Adam([weight], lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (weight * weight - 1j).abs().sum().backward()
            optimizer.step()
        return weight

    assert_same_as_cpu(device, train, complex_rand(3))


VIEWS = [
    lambda z: z.conj(),
    lambda z: z.mT if z.dim() > 1 else z,
    lambda z: z[1:] if z.dim() else z,
    lambda z: z[..., ::2] if z.dim() else z,
    lambda z: z[-1] if z.dim() and len(z) else z,
    lambda z: z.unsqueeze(0) if z.dim() < 3 else z.diagonal(),
    lambda z: z.chunk(2, -1)[-1] if z.dim() else z,
    lambda z: z.real,
    lambda z: z.imag if z.is_complex() else z,
    lambda z: torch.view_as_real(z) if z.is_complex() and not z.is_conj() else z,
]
WRITES = [
    lambda z: z.mul_(-2),
    lambda z: z.fill_(3 - 1j if z.is_complex() else 3),
    lambda z: z.copy_(torch.arange(z.numel()).view(z.shape) * (1j if z.is_complex() else 1)),
    lambda z: z.add_(z.flip(list(range(z.dim())))),
    lambda z: torch.neg(z * z, out=z),
]


@on_the_device
@given(st.booleans(), st.lists(st.sampled_from(VIEWS), max_size=4), st.sampled_from(WRITES))
def test_a_write_through_any_view_reaches_its_base(device, is_base_real, views, write):
    def compute(base):
        view = torch.view_as_complex(base[1:]) if is_base_real else base
        for step in views:
            view = step(view)
        place = view.shape, view.stride(), view.storage_offset(), view.is_conj(), view.is_neg()
        return write(view).clone(), place if view.numel() else None

    assert_same_as_cpu(device, compute, rand(3, 4, 3, 2) if is_base_real else complex_rand(3, 4, 3))


@on_the_device
def test_geometry_changes_as_on_the_cpu(device):
    def compute(z):
        turned = z.clone().t_().unsqueeze_(0)
        grown = z.clone().resize_(4, 4)[:3]
        flat = z.view(torch.float32)
        flat.view(torch.complex64)[0].mul_(2)
        strided = z[1:].as_strided((2, 2), (1, 3), 5), z[1:].as_strided((2,), (2,))
        return turned, turned.stride(), grown, flat, strided, z.view(torch.int64), z.data_ptr() - z[1].data_ptr()

    assert_same_as_cpu(device, compute, complex_rand(3, 4))


@on_the_device
@pytest.mark.parametrize(
    "mistake",
    [
        lambda z: torch.view_as_real(z.conj()),
        lambda z: torch.view_as_complex(z.real.flatten().clone()[1:5].view(2, 2)),
        lambda z: z.t().view(-1),
        lambda z: z @ z,
        lambda z: z < z,
        lambda z: z.real.clone().mul_(z),
        lambda z: torch.istft(z, 4, 4, window=torch.hann_window(4, device=z.device)),
    ],
)
def test_a_mistake_raises_as_on_the_cpu(device, mistake):
    for place in ("cpu", device):
        with pytest.raises(RuntimeError):
            mistake(complex_rand(3, 4).to(place))


@on_the_device
def test_a_checkpoint_keeps_its_values_and_its_shared_memory(device):
    z, file = complex_rand(3, 4), io.BytesIO()
    torch.save([z, z[1]], file)
    file.seek(0)
    whole, row = torch.load(file, map_location=device, weights_only=True)
    row.mul_(1j)
    z[1] *= 1j
    torch.testing.assert_close(whole.cpu(), z)


def test_a_part_may_be_a_scalar_on_the_cpu(device):
    half = torch.tensor(0.5)
    assert_same_as_cpu(
        device, lambda x: (torch.complex(x, half), torch.complex(half, x), torch.polar(half, x)), rand(3)
    )


def spectral_mask(audio, window, weight):
    spectrum = torch.stft(audio, 128, 32, window=window, return_complex=True)
    return torch.istft(spectrum * (spectrum.abs() * weight).sigmoid(), 128, 32, window=window, length=audio.shape[1])


def rotary(query, angles):
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(query.unflatten(-1, (4, 2))) * turns).flatten(3)


def fourier_layer(image, weight):
    spectrum = torch.fft.rfft2(image)
    kept = torch.zeros_like(spectrum)
    kept[:, :, :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :3, :3], weight)
    kept[:, :, -3:, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -3:, :3], weight.conj())
    return torch.fft.irfft2(kept, s=image.shape[-2:])


def free_u(features):
    spectrum = torch.fft.fftshift(torch.fft.fftn(features, dim=(-2, -1)), dim=(-2, -1))
    mask = torch.ones_like(features)
    mask[..., 3:5, 3:5] = 0.2
    return torch.fft.ifftn(torch.fft.ifftshift(spectrum * mask, dim=(-2, -1)), dim=(-2, -1)).real


PROGRAMS = {
    spectral_mask: (rand(2, 500).requires_grad_(), torch.hann_window(128), rand(65, 1).requires_grad_()),
    rotary: (rand(1, 5, 3, 8).requires_grad_(), rand(5, 1, 4)),
    fourier_layer: (rand(2, 4, 10, 12).requires_grad_(), complex_rand(4, 4, 3, 3).requires_grad_()),
    free_u: (rand(1, 2, 8, 7).requires_grad_(),),
}


@on_the_device
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_and_its_gradients_stay_on_the_device(device, program):
    with autoshim.profile(max_cpu_calls=0):
        assert_same_as_cpu(device, with_gradients(program), *PROGRAMS[program], rtol=1e-4, atol=1e-5)


@on_the_device
@pytest.mark.directml
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_steady_step_copies_nothing(device, program):
    inputs = [each.detach().to(device).requires_grad_(each.requires_grad) for each in PROGRAMS[program]]
    for _ in range(2):
        with device_traffic() as traffic:
            program(*inputs).sum().backward()
    assert traffic["device_to_host_bytes"] == 0
    assert traffic["host_to_device_bytes"] < 100


@on_the_device
def test_a_window_is_checked_again_after_a_write(device):
    spectrum, window = complex_rand(5, 6).to(device), torch.ones(8, device=device)
    torch.istft(spectrum, 8, 4, window=window)
    with pytest.raises(RuntimeError, match="window overlap add min"):
        torch.istft(spectrum, 8, 4, window=window.zero_())


@on_the_device
@pytest.mark.directml
def test_an_op_without_a_formula_makes_one_trip_to_the_cpu(device):
    z = complex_rand(4, 4)
    moved = z.to(device)
    with autoshim.profile() as profile, device_traffic() as traffic:
        result = moved.acos()
    assert routes(profile) == {"acos": "cpu"}
    assert profile.report.bytes_to_host == traffic["device_to_host_bytes"] == z.nbytes
    assert profile.report.bytes_to_device == traffic["host_to_device_bytes"] == z.nbytes
    torch.testing.assert_close(result.cpu(), z.acos())


@on_the_device
def test_a_rule_can_send_a_transform_to_the_cpu(device, enable):
    enable(POLICY.format("float32") + '[[rule]]\nop = "_fft_r2c"\nroute = "cpu"\nreason = "Forced."')
    with autoshim.profile() as profile:
        assert_same_as_cpu(device, torch.fft.rfft, rand(8))
    assert routes(profile)["_fft_r2c"] == "cpu"


def test_powers_of_zero_are_the_cpus(device):
    def powers(base, exponent):
        results = base**exponent, base**exponent.real, base.real**exponent, base.real**0j, base**-1.5
        return [torch.view_as_real(each) for each in results]

    exponent = torch.tensor([0, 1, -1, 1j, 1 + 1j, -1 + 1j, 0])
    assert_same_as_cpu(device, powers, torch.tensor([0, 0, 0, 0, 0, 0, 2 + 1j]), exponent)
