"""Every test runs on the real backend that is installed. One marked for another backend or system is deselected.

`AUTOSHIM_TEST_DEVICE` names the backend, and then its absence is an error. With `none`, or with no backend installed,
the tests that use a backend are deselected.
"""

import importlib.util
import os
import sys

import pytest
import torch
from hypothesis import settings

import autoshim
from autoshim.backends import descriptors, discovery

HAS_A_BACKEND = any(map(importlib.util.find_spec, descriptors.MODULES))
CHOSEN = os.environ.get("AUTOSHIM_TEST_DEVICE") or ("" if HAS_A_BACKEND else "none")
BACKEND = None if CHOSEN == "none" else discovery.load(CHOSEN)
MARKERS = {"directml": "torch_directml", "vulkan": "torchvulkan", "dlprim": "pytorch_ocl", "cuda": "cuda"}

os.environ.pop("AUTOSHIM_POLICY", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", metavar="I/N", help="run only every Nth test, from number I")


@pytest.hookimpl(trylast=True)  # After -k, -m and --deselect, so that shards are equal.
def pytest_collection_modifyitems(config, items):
    def belongs(item):
        wanted = {MARKERS[mark.name] for mark in item.iter_markers() if mark.name in MARKERS}
        if item.get_closest_marker("windows") and sys.platform != "win32":
            return False
        if BACKEND is None:
            return not wanted and {"backend", "device"}.isdisjoint(item.fixturenames)
        return not wanted or BACKEND.name in wanted

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    first, step = map(int, config.getoption("--shard").split("/"))
    items[:] = list(filter(belongs, items))[first::step]


@pytest.fixture(scope="session")
def backend():
    return BACKEND


@pytest.fixture(scope="session")
def device(backend):
    return backend.device()


@pytest.fixture(scope="session", autouse=True)
def _division_has_been_probed():
    """A process's first division on DirectML reads 8 bytes back, which must not fall into a test that counts them."""
    if BACKEND is not None and BACKEND.name == "torch_directml":
        with autoshim.enable(report=False):
            ones = torch.ones(2).to(BACKEND.device())
            ones.div(ones)


@pytest.fixture(scope="module")
def shimmed(backend):
    """`enable()` with the shipped policy, for all of a module's tests."""
    with autoshim.enable(devices=[backend.device_type], report=False):
        yield


@pytest.fixture
def enable(tmp_path, backend):
    """`enable(toml_text, **options)`, undone after the test."""
    restorers = []

    def start(policy=None, **options):
        path = tmp_path / f"policy{len(restorers)}.toml"
        path.write_text(policy or "", encoding="utf-8")
        restorers.append(autoshim.enable(path, **{"devices": [backend.device_type], "report": False, **options}))

    yield start
    if restorers:
        restorers[0].__exit__(None, None, None)
