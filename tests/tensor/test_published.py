"""Models in the formats that they are published in, through the libraries that load them."""

import json
import sys

import current_torch
import pytest

pytestmark = [pytest.mark.directml, current_torch.needed]


def output_of(program, *arguments, **env):
    command = "-m", "autoshim", "run", "--as-cuda", "--backports", current_torch.RUNNER.with_name(program)
    return current_torch.run(*command, *arguments, executable=sys.executable, env={"HF_HUB_OFFLINE": "1", **env})


def assert_loads_whole_and_generates(folder, name, device_megabytes, share_of_its_file):
    env = {"SOFTDML_DRY": "1", "SOFTDML_MEMORY_MB": str(device_megabytes)}
    seen = json.loads(output_of("published_models.py", name, folder, **env))
    assert (seen["devices"], seen["lengths"]) == (["cuda"], [16, 17, 18])
    assert seen["held"] < share_of_its_file * seen["file"]
    assert seen["to_host"] < 10_000


def test_a_llama_of_2_gb_in_bfloat16_runs_on_4_gb(tmp_path):
    assert_loads_whole_and_generates(tmp_path, "bfloat16", 4096, share_of_its_file=1.05)


def test_every_gguf_layout_is_unpacked_exactly_and_cheaply():
    weights = 2**16
    rows = [line.split() for line in output_of("gguf_layouts.py", weights).splitlines()]
    assert [name for name, is_equal, *_ in rows if is_equal != "True"] == []
    costs = {name: (int(kernels), int(bound) / weights) for name, _, kernels, bound in rows}
    # Kernels, and bytes for each weight.
    limits = {"Q2_K": (40, 40), "Q3_K": (70, 55), "Q4_1": (22, 42), "Q4_K": (52, 45), "Q5_0": (50, 90)}
    limits |= {"Q5_K": (65, 60), "Q6_K": (40, 40)}
    over = {name: costs[name] for name, most in limits.items() if costs[name][0] > most[0] or costs[name][1] > most[1]}
    assert over == {}
