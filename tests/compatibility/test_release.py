"""What the first release, commit 52b4810, accepted and wrote still works.

It wrote the files in `release/`, by `program.py` and by `autoshim probe --no-builtin --ops var --columns float32
--samples 3 --out probed.toml --results results.jsonl`. Only the folder's name was then taken out of `report.json`.
"""

import argparse
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from support import assert_same_as_cpu, python, rand, routes

import autoshim
from autoshim import cli
from autoshim.diagnosis.probe.results import Results
from autoshim.policy import reader

HERE = Path(__file__).parent
RELEASE = HERE / "release"
X = torch.tensor([1.0, 2.0, 4.0])

PROGRAM = "--policy a --policy b --no-builtin --device cuda --verify --sample 0.5 --learn f --max-runs 2"
COMMAND_LINES = [
    f"run {PROGRAM} --strict --observe --report cost.html -m train --epochs 3",
    f"debug {PROGRAM} --repro bug.py train.py --epochs 3",
    "probe --out f --device dml:1 --policy a --no-builtin --bare --ops var flip --columns measure all --samples 2"
    " --slice 0.5 --seed 1 --quick --jobs 2 --timeout 5 --results r --retry --fail-under 99.5",
    "explain lerp --policy a --no-builtin --device dml",
    "report before.json after.json --by line --save cost.html",
    "doctor --device dml --policy a --no-builtin",
]


def keys(document, prefix=""):
    """Each key's path, with the type of its value."""
    if isinstance(document, list):
        return {key for item in document for key in keys(item, prefix)}
    if isinstance(document, dict):
        return {key for name, value in document.items() for key in keys(value, f"{prefix}.{name}")}
    return {(prefix, type(document))}


@pytest.mark.directml
def test_a_program_that_uses_the_whole_api_runs_and_its_report_has_every_key(tmp_path):
    done = python(HERE / "program.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "finished\n"), done.stderr
    old, new = (json.loads((folder / "report.json").read_bytes()) for folder in (RELEASE, tmp_path))
    assert keys(old) <= keys(new)


@pytest.mark.parametrize("line", COMMAND_LINES, ids=lambda line: line.split()[0])
def test_every_flag_is_accepted(line, monkeypatch):
    parsed = []
    monkeypatch.setattr(getattr(cli, line.split()[0]), "main", lambda args: parsed.append(args) or 0)
    assert cli.main(line.split()) == 0
    assert [type(args) for args in parsed] == [argparse.Namespace]


def test_a_policy_with_every_key_opens_whole():
    policy = reader.read(HERE / "every_key.toml")
    assert [rule.route for rule in policy.rules] == ["cpu", "native", "reshape", "cast", "rewrite", "error"]
    assert [len(rule.conditions) for rule in policy.rules] == [4, 18, 1, 4, 0, 0]
    assert [stand_in.store for stand_in in policy.stand_ins] == [torch.float32, None]
    assert len(policy.patches) == 19


@pytest.mark.directml
def test_a_policy_with_every_key_takes_effect(enable, device):
    enable((HERE / "every_key.toml").read_text("utf-8"))
    x = rand(2, 3).to(device)
    with autoshim.profile() as profile:
        x.cumsum(1), x.tanh(), torch.nn.functional.silu(x), x.double().exp()
    assert routes(profile).items() >= {"cumsum": "cpu", "tanh": "cast", "silu": "rewrite", "exp": "cast"}.items()
    with pytest.raises(autoshim.AutoshimError, match="Not here"):
        x.tan()


@pytest.mark.directml
def test_a_probed_policy_still_corrects_its_op(enable, device):
    enable((RELEASE / "probed.toml").read_text("utf-8"), builtin=False)
    for x in (rand(5), rand(5, dtype=torch.float64), rand(1, 2, 5, 2, 5, 5)):
        assert_same_as_cpu(device, torch.var, x)


def test_a_probe_resumes_from_its_results(tmp_path):
    path = Path(shutil.copy(RELEASE / "results.jsonl", tmp_path))
    header, *samples = map(json.loads, path.read_bytes().splitlines())
    results = Results(path, **header)
    found = [results.get((sample["op"], sample["column"], sample["index"])).outcome.status for sample in samples]
    assert found == ["wrong", "right", "wrong", "right", "right"]


def test_a_report_opens_whole(capsys):
    path = RELEASE / "report.json"
    old, new = json.loads(path.read_bytes()), autoshim.Report.load(path).to_dict()
    for before, after in [(old, new), *zip(old.pop("rows"), new["rows"], strict=True)]:
        assert {key: after[key] for key in before} == before
    assert cli.main(["report", str(path), "--by", "line"]) == 0
    assert "program.py:" in capsys.readouterr().out


@pytest.mark.directml
def test_a_checkpoint_returns_to_the_device_with_its_dtypes_ties_and_views(enable, device):
    enable()
    found = torch.load(RELEASE / "tensors.pt", weights_only=False)
    assert [name for name, tensor in found.items() if tensor.device != device] == ["on the CPU"]
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.int64, torch.bool):
        torch.testing.assert_close(found[str(dtype)].cpu(), X.to(dtype), rtol=0, atol=0)
    for name, dtype in [("weight", torch.float32), ("bfloat16 weight", torch.bfloat16)]:
        assert isinstance(found[name], torch.nn.Parameter) and found[name].requires_grad
        torch.testing.assert_close(found[name].detach().cpu(), X.to(dtype), rtol=0, atol=0)
    assert found["tied"] is found["weight"] and found["weight"].note == "kept"
    assert found["sparse"].is_sparse and torch.equal(found["sparse"].to_dense().cpu(), X)
    found["row"].neg_()
    assert found["whole"].cpu().tolist() == [[0, 1, 2], [-3, -4, -5]]


@pytest.mark.directml
def test_a_checkpoint_in_each_other_format_opens(enable, device):
    enable()
    weights = torch.load(RELEASE / "weights.pt", weights_only=True)
    legacy = torch.load(RELEASE / "legacy.pt", weights_only=False)
    pickled = pickle.loads((RELEASE / "tensor.pickle").read_bytes())
    for tensor in (weights["whole"], legacy):
        assert tensor.device == device and tensor.cpu().tolist() == [[0, 1, 2], [3, 4, 5]]
    for tensor in (weights["half"], pickled):
        assert tensor.device == device and tensor.dtype == torch.bfloat16 and tensor.cpu().tolist() == [1, 2, 4]


def test_a_checkpoint_opens_on_the_cpu_without_the_shim():
    weights = torch.load(RELEASE / "weights.pt", weights_only=True)
    torch.testing.assert_close(weights, {"whole": torch.arange(6.0).reshape(2, 3), "half": X.bfloat16()})
