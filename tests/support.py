"""Helpers for comparing with the CPU, and for running a program in a process of its own."""

import contextlib
import copy
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

ROOT = Path(__file__).parents[1]
#: The environment for a process group on this machine. torch 2.4.1 for Windows asks for libuv, and lacks it.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "USE_LIBUV": "0"}
#: The last line of `autoshim run` for a program that imports no torch.
NEVER_IN_USE = "autoshim: the shim was never in use: no process within its reach loaded a PyTorch backend.\n"

posix_signals = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no signal to send to one process.")


def rand(*shape, dtype=torch.float32, seed=0):
    """Seeded values on the CPU: in [-1, 1) for floats, and from -9 to 9 for integers."""
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu") * 2 - 1
    if dtype == torch.bool:
        return values > 0
    if dtype.is_floating_point or dtype.is_complex:
        return values.to(dtype)
    return (values * 9.9 if dtype.is_signed else values.abs() * 9.9).to(dtype)


def assert_same_as_cpu(device, function, *inputs, **tolerances):
    """`function` gives the same results on the device, leaves them there, and does the same to its inputs."""

    def run(place):
        moved = tree_map_only(
            torch.Tensor, lambda x: x.detach().clone().to(place).requires_grad_(x.requires_grad), inputs
        )
        return function(*moved), moved

    def fetch(tensor):
        assert tensor.device.type == device.type
        return tensor.detach().cpu()

    want = tree_map_only(torch.Tensor, torch.Tensor.detach, run("cpu"))
    got = tree_map_only(torch.Tensor, fetch, run(device))
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def with_gradients(function):
    """Make `function` also return the gradients of its inputs, under an uneven cotangent."""

    def run(*inputs):
        result = function(*inputs)
        wanted = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
        cotangent = rand(*result.shape, dtype=result.dtype, seed=99).to(result.device)
        return result, torch.autograd.grad(result, wanted, cotangent)

    return run


def routes(profile):
    """`{op: route}` for a profiled region, without the namespace and the overload."""
    return {row.op.split("::")[1].split(".")[0]: row.route for row in profile.report.rows}


def assert_compiles(function, device, *shapes, calls=4, **tolerances):
    """Each call has new values. The results are compared last, so a later call must not have overwritten them."""
    is_module = isinstance(function, torch.nn.Module)
    compiled = torch.compile(copy.deepcopy(function).to(device) if is_module else function)
    got, want = [], []
    for call in range(calls):
        inputs = [rand(*shape, seed=10 * call + i) for i, shape in enumerate(shapes)]
        moved = [each.to(device) for each in inputs]
        got.append((compiled(*moved), moved))
        want.append((function(*inputs), inputs))
    torch.testing.assert_close(got, want, check_device=False, **tolerances)


@contextlib.contextmanager
def device_traffic():
    """Yields a dict that afterwards holds what the software DirectML device did in the block."""
    import softdml

    before, spent = softdml.counters(), {}
    yield spent
    spent.update({name: count - before[name] for name, count in softdml.counters().items()})


def python(*arguments, env=None, timeout=600, executable=sys.executable, **options):
    """Run this Python, with the checkout and these helpers importable."""
    path = os.pathsep.join(
        filter(None, [str(ROOT), str(ROOT / "tests"), str(ROOT / "tests/programs"), os.environ.get("PYTHONPATH")])
    )
    return subprocess.run(
        [executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        check=False,
        **options,
    )


def torchrun(program, *options, **keywords):
    """Run a program by the manual's own command for two processes, on a free port."""
    manual = "".join(page.read_text(encoding="utf-8") for page in sorted((ROOT / "docs").glob("*.md")))
    words = re.search(r"autoshim run (?:--as-cuda )?(-m torch\.distributed\.run .*?) train\.py", manual)[1].split()
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"GLOO_SOCKET_IFNAME": "lo", "PET_MASTER_PORT": str(server.getsockname()[1])}
    return python("-m", "autoshim", "run", *options, *words, program, env=env, timeout=240, **keywords)


def embedded_python(folder, *lines):
    """A copy of this Python as portable bundles have it: a `._pth` file is all of its path. `lines` go in that file."""
    folder.mkdir()
    home = Path(sys.base_prefix)
    if sys.platform == "win32":
        for file in (home / "python.exe", *home.glob("*.dll"), *home.glob("Library/bin/*.dll")):
            shutil.copy(file, folder)
        executable, name = folder / "python.exe", "python{}{}._pth".format(*sys.version_info)
    else:
        executable, name = Path(shutil.copy(sys.executable, folder / "python")), "python._pth"
    library = Path(os.__file__).parent
    path = [library, library / "lib-dynload", home / "DLLs", ".", *lines, sysconfig.get_path("purelib")]
    (folder / name).write_text("".join(f"{line}\n" for line in path), encoding="utf-8")
    return executable


def script(folder, source, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path
