import os
import signal

import pytest
import torch
from support import assert_same_as_cpu, rand, with_gradients

from autoshim import ops
from autoshim.diagnosis.crash import analysis, recorder, report
from autoshim.diagnosis.crash.recorder import Entry
from autoshim.diagnosis.isolation.spec import CallSpec
from autoshim.diagnosis.watching.origins import Origin
from autoshim.launch.process import Ending
from autoshim.routing.plan import Level
from autoshim.session import session


@pytest.fixture
def recordings(tmp_path, enable):
    enable()
    session.instrumented(recorder.Recorder(tmp_path).install)
    return lambda: recorder.read(tmp_path)


def test_only_the_last_calls_are_kept_and_none_stays_open_after_an_error(recordings, device):
    x = torch.ones(2).to(device)
    for number in range(30):
        x + number
    with pytest.raises(RuntimeError):
        x + torch.ones(3).to(device)
    (recording,) = recordings()
    assert not recording.open
    assert [entry.call.arguments.get("other") for entry in recording.finished[:6]] == list(range(24, 30))
    assert {entry.origin.site[0] for entry in recording.finished} == {__file__}


def test_a_call_too_long_for_its_slot_is_cut_short_and_still_made(recordings, device):
    assert torch.cat([torch.ones(1).to(device)] * 500).shape == (500,)
    call = recordings()[0].finished[-1].call
    assert call.label == "aten::cat" and 1 < len(call.arguments["tensors"]) < 500


def test_recording_changes_no_result(recordings, device):
    class Marked(torch.Tensor):
        pass

    def work(x):
        y = x.clone()
        y[1:].mul_(2.5)
        return (y.T @ x).softmax(-1).max(0).values.as_subclass(Marked).as_subclass(torch.Tensor) + torch.ones_like(x)

    assert_same_as_cpu(device, with_gradients(work), rand(3, 4).requires_grad_())
    assert any(entry.origin.node for recording in recordings() for entry in recording.finished)


def open_calls(*names):
    """Calls from the outermost in. One with a star has reached the backend's own kernel."""
    return [Entry(CallSpec(f"aten::{name.rstrip('*')}", {}), Origin(None), name.endswith("*")) for name in names]


@pytest.mark.parametrize(
    ("calls", "blamed"),
    [
        (open_calls("sum.dim_IntList", "sum.IntList_out*", "as_strided"), 0),
        (open_calls("lerp.Scalar", "mul.Tensor", "mul.out*"), 1),
        (open_calls("flip", "flip*"), 1),
        (open_calls("_prelu_kernel_backward*", "mul.Tensor", "mul.out*"), 0),
        (open_calls("flip*", "_to_copy", "empty_strided"), 2),
        (open_calls("_to_copy", "copy_"), 1),
    ],
)
def test_the_blame_goes_to_the_kernel_and_not_to_a_route_or_to_the_kernels_own_steps(calls, blamed):
    assert recorder.culprit(calls) is calls[blamed]


@pytest.mark.parametrize(
    ("status", "headline"),
    [
        (0xC0000005, "died (an access violation, 0xC0000005) in aten::neg."),
        (-signal.SIGTERM, "was killed by SIGTERM while it was in aten::neg."),
    ],
)
def test_a_call_is_on_disk_while_it_runs(recordings, tmp_path, device, status, headline):
    crashes = []

    def examining(call, inner):
        def kernel(*args, **kwargs):
            crashes.append(analysis.examine(tmp_path, Ending(status, os.getpid())))
            return inner(*args, **kwargs)

        return kernel

    def install(installation):
        for op in installation.table.own.intersection(ops.family("neg")):
            installation.hook(op, examining, Level.PATCH)

    session.instrumented(install)
    torch.ones(2).to(device).neg()
    assert crashes[0].culprit.call.label == "aten::neg" and crashes[0].calls[-1].is_native
    assert headline in report.describe(crashes[0], "")
