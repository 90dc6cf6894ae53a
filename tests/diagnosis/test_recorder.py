import pytest
import torch
from support import assert_same_as_cpu, rand, with_gradients

from autoshim.diagnosis import recorder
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
