"""Collectives and DistributedDataParallel work on device tensors, by way of the host."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from reports_open import _group_of_one
from support import rand, torchrun
from torch import nn

import autoshim

pytestmark = pytest.mark.usefixtures("out_of_tree")


def test_two_processes_under_torchrun_reach_the_cpus_weights(tmp_path):
    program = Path(__file__).with_name("two_processes.py")
    finished = torchrun(program, "--report", "report.json", cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (0, "same\n" * 2), finished.stderr
    rows = {row["op"]: row for row in json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["rows"]}
    assert (rows["c10d::send"]["calls"], rows["c10d::send"]["bytes_to_host"]) == (2, 16)


def test_a_step_is_billed_its_gradients_each_way(enable, device):
    enable()
    with _group_of_one():
        net = nn.parallel.DistributedDataParallel(nn.Linear(4, 2).to(device))
        with autoshim.profile() as profile:
            net(rand(3, 4).to(device)).sum().backward()
    (row,) = (row for row in profile.report.rows if row.route == "cpu")
    assert (row.op, row.calls, row.bytes_to_host, row.bytes_to_device) == ("c10d::allreduce", 1, 40, 40)
    assert row.sites[0].file == __file__


def test_a_parameter_with_no_gradient_gets_pytorchs_error(enable, device):
    enable()
    net = nn.Linear(4, 2)
    net.unused = nn.Parameter(rand(1))
    with _group_of_one():
        model = nn.parallel.DistributedDataParallel(net.to(device))
        model(rand(3, 4).to(device)).sum().backward()
        with pytest.raises(RuntimeError, match="find_unused_parameters"):
            model(rand(3, 4).to(device))


def test_strict_refuses_a_collective_of_the_device_alone(enable, device):
    enable(strict=True)
    with _group_of_one():
        dist.all_reduce(torch.ones(2))
        with pytest.raises(autoshim.StrictError, match="c10d::allreduce"):
            dist.all_reduce(torch.arange(2).to(device))
