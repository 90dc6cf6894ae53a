"""With the shim, a step of a full-size model takes fewer kernels than on the bare backend."""

import json

import pytest
from support import python

pytestmark = pytest.mark.directml

# Each model is built and run bare, and then the same one runs under the shim.
STEPS = """
import json, sys, autoshim
from benchmarks.fullsize import WARM_STEPS, Side, start
turn = start(Side(sys.argv[1]))
bare = turn()
autoshim.enable(report=False)
print(json.dumps([bare, [turn() for _ in range(WARM_STEPS + 1)][-1]]))
"""


@pytest.mark.parametrize(
    ("model", "kernels", "bytes_bound"),
    [("diffusion_512", 0.55, 0.85), ("llama_token_float16", 0.72, 1), ("gpt2_token_float16", 0.85, 1)],
)
def test_a_step_takes_a_share_of_the_bare_backends_work(model, kernels, bytes_bound):
    pytest.importorskip("diffusers")
    done = python("-c", STEPS, model, env={"SOFTDML_DRY": "1", "SOFTDML_MEMORY_MB": "8192"})
    assert done.returncode == 0, done.stderr
    (_, bare_kernels, bare_bytes), (_, shimmed_kernels, shimmed_bytes) = json.loads(done.stdout)
    assert 0 < shimmed_kernels <= kernels * bare_kernels
    assert 0 < shimmed_bytes <= bytes_bound * bare_bytes
