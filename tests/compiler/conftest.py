import warnings

import pytest
import torch

from autoshim import compiler
from autoshim.recording import replayer


@pytest.fixture(autouse=True)
def replays(enable, monkeypatch):
    """Enables the shim, and lists the programs of the graphs' replays as they run."""
    enable()
    torch.compiler.reset()
    ran, call = [], replayer.Replay.__call__

    def noting(self, *args):
        result = call(self, *args)
        if result is not replayer.DECLINED:
            ran.append(self.program)
        return result

    monkeypatch.setattr(replayer, "RECORDED_CALL", 10**9)  # No single op's plan.
    monkeypatch.setattr(replayer.Replay, "__call__", noting)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "autoshim")
        yield ran


@pytest.fixture
def node_by_node(replays):
    """For tests that count a graph's steps, which a backend's own fused kernels would merge."""
    installation = compiler.current[0].installation
    installation.replace(installation.backend, "fuse", lambda graph: None)
