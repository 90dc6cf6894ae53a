"""Work that does not fit at once runs in pieces, or is refused with the error that applications catch."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, assert_same_as_cpu, python, rand, script

import autoshim
from autoshim import ops
from autoshim.routing import splitting
from autoshim.routing.plan import Level
from autoshim.session import session


def dry_run(name):
    env = {"SOFTDML_DRY": "1", "SOFTDML_MEMORY_MB": "8192"}
    done = python(ROOT / "tests/routing/large_work.py", name, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.directml
@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("full_diffusion_1024", 5), ("full_long_context_training", 8), ("masked_attention", 8), ("encoder_layer", 8)],
)
def test_long_attention_fits_and_stays_on_the_device(name, gigabytes):
    seen = dry_run(name)
    assert seen["to_host"] < 10**6
    assert seen["peak"] < gigabytes * 2**30


@pytest.mark.directml
@pytest.mark.parametrize("name", ["full_spectral_mask", "full_complex_rotary", "full_fourier_layer_training"])
def test_a_steady_step_on_complex_numbers_copies_nothing_to_the_host(name):
    assert dry_run(name)["steady_copies"] == 0


@pytest.mark.directml
def test_a_wide_linear_layer_on_a_large_batch_stays_on_the_device():
    assert dry_run("wide_batched_linear")["to_host"] == 0


@pytest.mark.directml
def test_a_tensor_past_the_plugins_limit_is_refused_by_name():
    seen = dry_run("refusals")
    assert [name for name, text in seen["errors"].items() if "limit of 4,294,967,292" not in text] == []
    assert "4,294,967,296 bytes" in seen["errors"]["empty"]
    assert (seen["rows"], seen["cpu"]) == ([2**16], 0)


SPLIT = {
    "mul": lambda x: x * x[0],
    "abs": lambda x: x.abs(),  # PyTorch hands its kernel an empty `out=`.
    "exp": lambda x: torch.exp(x, out=x.new_empty(0)),
    "sum": lambda x: x.sum((2, 3)),
    "_softmax": lambda x: x.softmax(1),
    "cumsum": lambda x: x.cumsum(2),
    "baddbmm": lambda x: torch.baddbmm(x[:, 0], x[:, 0], x[:, 1].mT),
    "addmm": lambda x: F.linear(x.flatten(1), x[:3].flatten(1), x[0, 0, 0, :3]),
    "native_layer_norm": lambda x: F.layer_norm(x, [4]),
    "native_group_norm": lambda x: F.group_norm(x, 2),
    "convolution_overrideable": lambda x: F.conv2d(x, x[:3, :, :2, :2].contiguous()),
    "upsample_nearest2d": lambda x: F.interpolate(x, scale_factor=2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
}


@pytest.mark.directml
@pytest.mark.parametrize(("family", "function"), SPLIT.items(), ids=SPLIT)
def test_a_call_that_runs_out_of_memory_is_made_in_pieces(family, function, backend, device, enable, monkeypatch):
    """The kernel is the real one, behind a layer that has room for two items of the batch of seven."""

    def cramped(call, inner):
        def refuse(*args, **kwargs):
            raise RuntimeError("Could not allocate tensor. There is not enough GPU video memory available!")

        return refuse if any(tensor.shape[:1] in ((4,), (7,)) and tensor.dim() > 1 for tensor in call.inputs) else inner

    monkeypatch.setattr(splitting, "_SMALL", 1)
    enable('rule = [{ op = "native_layer_norm", route = "native" }]')  # A formula would not reach that kernel.
    own = session.installations[backend.key].table.own.intersection([*ops.family(family), ops.get("linear.out")])
    session.instrumented(lambda installation: [installation.hook(op, cramped, Level.NATIVE) for op in own])
    with autoshim.profile() as profile:
        for _ in range(3):
            assert_same_as_cpu(device, function, rand(7, 2, 4, 4), rtol=1e-4, atol=1e-5)
    assert [row.calls for row in profile.report.rows if "in pieces" in row.reason] == [3]


@pytest.mark.directml
def test_a_full_device_splits_what_it_can_and_says_what_holds_its_memory(tmp_path):
    source = """
        import autoshim, gc, torch, torch_directml
        autoshim.enable(report=False)
        gc.disable()  # An error must let go of a call's temporaries by itself.
        device = torch_directml.device()
        x = torch.arange(8.0).view(8, 1).expand(8, 2**21).contiguous().to(device)
        print(x.hypot(x)[:, 0].tolist()[3], any("in pieces" in row.reason for row in autoshim.report().rows))
        del x
        weights = torch.zeros(2**23, dtype=torch.bfloat16).to(device) * 1
        for attempt in (lambda x: x.detach().repeat(99), lambda x: x.expand(99, -1).exp()):
            try:
                attempt(weights.float().requires_grad_())
            except torch.cuda.OutOfMemoryError as error:
                print(repr(str(error)))
    """
    done = python(script(tmp_path, source), env={"SOFTDML_MEMORY_MB": "500"})
    result, *errors = done.stdout.splitlines()
    assert result.startswith("4.2426") and result.endswith("True"), done.stderr
    assert len(errors) == 2
    for error in errors:
        assert "bytes" in error and "Device memory in use: " in error and " of 500.0 MiB" in error
        assert "16.0 MiB of it is there because bfloat16 is kept as float32" in error
