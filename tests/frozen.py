"""A program that PyInstaller has frozen keeps the shipped rules and corrections. `make test-frozen` runs this."""

import json
import os
import shutil

import pytest
from support import python, script
from test_install import built_wheel, pip

pytestmark = pytest.mark.directml

PROGRAM = """
    import autoshim
    autoshim.enable(as_cuda=True, report="cost.json")
    import sys, torch

    x = torch.tensor([1.0, 2.0, 3.0]).cuda()
    results = x.var(), x.lerp(x * 3, 0.5).sum(), torch.ones([2] * 6).cuda().sum(1).mean(), x.sin().sum()
    print(sys.frozen, *(round(each.item(), 3) for each in results))
    autoshim.report().save("cost.html")
"""


def test_a_frozen_program_is_shimmed(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    pip("install", built_wheel(tmp_path), "--target", site)
    work.mkdir()
    unused = [f"--exclude-module={name}" for name in ("transformers", "scipy", "pandas", "matplotlib", "triton")]
    command = "-m", "PyInstaller", *unused, script(work, PROGRAM, "app.py")
    try:
        built = python(*command, cwd=work, env={"PYTHONPATH": os.fspath(site)}, timeout=1800)
        assert built.returncode == 0, built.stderr
        shutil.rmtree(site)
        for name in ("libd3d12.so", "libdxcore.so"):  # The software device stands for the system's own Direct3D.
            (work / "dist/app/_internal" / name).unlink(missing_ok=True)
        script(tmp_path, '[[rule]]\nop = "sin"\nroute = "cpu"', "autoshim.toml")
        done = python(executable=work / "dist/app/app", cwd=tmp_path, env={"PYTHONPATH": ""})
    finally:
        shutil.rmtree(work)
    assert done.stdout.split() == ["True", "1.0", "12.0", "2.0", "1.892"], done.stderr
    rows = json.loads((tmp_path / "cost.json").read_text(encoding="utf-8"))["rows"]
    assert [row["op"] for row in rows if row["route"] == "cpu"] == ["aten::sin"]
    assert "aten::lerp.Scalar" in {row["op"] for row in rows}
    assert {os.path.basename(site["file"]) for row in rows for site in row["sites"]} == {"app.py"}
