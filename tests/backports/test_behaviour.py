"""Each backport behaves as a current torch does, on the CPU, on the device and on stand-ins."""

import current_torch
import later_behaviour
import pytest
import torch
import torch.nn.functional as F
from support import device_traffic, rand
from torch import nn

import autoshim

pytestmark = pytest.mark.directml

#: A few roundings in 16 bits, relative to the largest value.
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-12, torch.bool: 0}


@pytest.fixture(scope="module", autouse=True)
def backported():
    with autoshim.enable(backports=True, report=False):
        yield


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("current") / "results.pt"
    current_torch.run(later_behaviour.__file__, path)
    return torch.load(path)


@current_torch.needed
@pytest.mark.parametrize("place", ["cpu", "device"])
@pytest.mark.parametrize("name", later_behaviour.CASES)
def test_a_call_gives_what_a_current_torch_gives(name, place, device, expected):
    device = device if place == "device" else torch.device("cpu")
    for _ in range(3):  # Later calls take cached plans.
        for got, want in zip(getattr(later_behaviour, name)(device), expected[name], strict=True):
            assert got.device.type == device.type
            tolerance = TOLERANCES[want.dtype] * float(want.double().abs().max())
            torch.testing.assert_close(got.detach().cpu(), want, rtol=0, atol=tolerance)


def test_grouped_queries_of_one_token_cost_no_more_kernels_than_plain_attention(device):
    def kernels(key_heads, **options):
        query, key = rand(1, 4, 1, 8).to(device), rand(1, key_heads, 5, 8).to(device)
        for _ in range(3):  # The first calls also initialize DirectML's operators, which counts as a kernel each.
            F.scaled_dot_product_attention(query, key, key, **options).cpu()
        with device_traffic() as spent:
            F.scaled_dot_product_attention(query, key, key, **options).cpu()
        return spent["dispatches"]

    assert 0 < kernels(2, enable_gqa=True) <= kernels(4)


def test_replaced_functions_can_still_be_scripted_traced_and_compiled():
    def function(x: torch.Tensor, mask: torch.Tensor):
        padded = nn.utils.rnn.pad_sequence([x[0], x[1, :1]], batch_first=True)
        return F.scaled_dot_product_attention(torch.rms_norm(padded, [4]), x, x, mask)

    inputs = rand(2, 3, 4), torch.ones(3, 3, dtype=torch.bool).tril()
    compiled = torch.compile(function, backend="eager", fullgraph=True)
    for form in (torch.jit.script(function), torch.jit.trace(function, inputs), compiled):
        torch.testing.assert_close(form(*inputs), function(*inputs))

    class Counting(nn.Module):
        def forward(self, x):
            self.last = x + (1 if torch.is_autocast_enabled("cpu") else 2)
            return self.last

    assert torch.compile(Counting(), backend="eager", fullgraph=True)(torch.zeros(())) == 2
    layer, x = nn.MultiheadAttention(4, 2), inputs[0]
    torch.testing.assert_close(torch.jit.script(layer)(x, x, x), layer(x, x, x))


def test_torchs_own_mask_subclass_still_works():
    from torch.nn.attention.bias import causal_lower_right

    query, key = rand(1, 1, 2, 4), rand(1, 1, 3, 4)
    want = F.scaled_dot_product_attention(query, key, key, torch.ones(2, 3, dtype=torch.bool).tril(1))
    torch.testing.assert_close(F.scaled_dot_product_attention(query, key, key, causal_lower_right(2, 3)), want)


def test_the_accelerator_is_the_device(device):
    with torch.accelerator.device_index(device.index):
        assert torch.accelerator.current_device_index() == device.index
    assert torch.accelerator.is_available() and torch.accelerator.current_accelerator().type == device.type
    before = torch.accelerator.memory_allocated()
    held = torch.zeros(1 << 20).to(device)
    torch.accelerator.synchronize()
    assert torch.accelerator.memory_allocated() - before >= held.numel() * 4
    assert not torch.mps.is_available() and not torch.is_autocast_enabled("mps")


def test_moved_names_are_torchs_own_classes():
    from torch.distributed import _tensor
    from torch.distributed._composable import fsdp
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor, parallel
    from torch.distributed.tensor.placement_types import Shard

    assert (DTensor, Shard, FSDPModule) == (_tensor.DTensor, _tensor.Shard, fsdp.FSDPModule)
    assert parallel.__name__ == "torch.distributed.tensor.parallel"


def test_flex_attention_can_be_imported_and_says_that_it_cannot_be_used():
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

    assert not isinstance(rand(2), BlockMask)
    for function in (flex_attention, create_block_mask, BlockMask.from_kv_blocks):
        with pytest.raises(autoshim.AutoshimError, match=r"needs a later torch.*sdpa"):
            function(rand(2))


def unknown_type(x: "Unknown") -> torch.Tensor: ...  # noqa: F821


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (
            lambda: F.scaled_dot_product_attention(rand(3, 1, 2), *[rand(2, 1, 2)] * 2, enable_gqa=True),
            RuntimeError,
            "divide",
        ),
        (lambda: nn.utils.rnn.pad_sequence([rand(1)], padding_side="top"), RuntimeError, "'top'"),
        (lambda: nn.Linear(1, 1).set_submodule("weight", nn.Tanh()), AttributeError, "weight"),
        (lambda: nn.Linear(1, 1).set_submodule("new", nn.Tanh(), strict=True), AttributeError, "new"),
        (lambda: nn.utils.get_total_norm(rand(1) / 0, error_if_nonfinite=True), RuntimeError, "non-finite"),
        (lambda: torch.library.infer_schema(unknown_type, mutates_args=()), ValueError, "Unknown"),
    ],
)
def test_a_bad_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
