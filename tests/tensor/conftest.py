"""The stand-ins of these tests apply to any backend, whether or not it needs them."""

import pytest

import autoshim

STAND_INS = """
[[stand_in]]
dtype = ["bfloat16", "float8"]
store = "packed"

[[stand_in]]
dtype = "complex64"
store = "float32"

[[stand_in]]
dtype = ["complex", "float64", "uint16"]
store = "host"

[[stand_in]]
layout = "sparse"
store = "host"
"""


@pytest.fixture(scope="module")
def policy_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "stand_ins.toml"
    path.write_text(STAND_INS, encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def stand_ins(policy_file, device):
    with autoshim.enable(policy_file, devices=[device], report=False):
        yield
