"""A program that uses the whole API of the first release. It must go on running as it is, so never edit it to fit.

It writes its files to the current folder. Those in `release/` are what it wrote under commit 52b4810.
"""

import io
import pickle
from pathlib import Path

import torch
import torch_directml

import autoshim
from autoshim import AutoshimError, BudgetError, PolicyError, Report, ShimTensor, StrictError

device = torch_directml.device()
x = torch.tensor([1.0, 2.0, 4.0])
mine = Path("mine.toml")
mine.write_text(
    '[[rule]]\nop = "exp"\nroute = "cpu"\nreason = "Mine, caf\u00e9."\nremedy = "None."\n', encoding="utf-8"
)


def raised(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except AutoshimError as error:
        return error


def over_budget(**budget):
    with autoshim.profile(**budget):
        x.to(device).exp()


def tensors():
    """One of each kind that a checkpoint can hold."""
    whole = torch.arange(6.0).reshape(2, 3).to(device)
    weight = torch.nn.Parameter(x.to(device))
    weight.note = "kept"
    dtypes = [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.int64, torch.bool]
    return {
        "whole": whole,
        "row": whole[1],
        "weight": weight,
        "tied": weight,
        "bfloat16 weight": torch.nn.Parameter(x.bfloat16().to(device)),
        "sparse": x.to_sparse().to(device),
        "on the CPU": x,
        **{str(dtype): x.to(dtype).to(device) for dtype in dtypes},
    }


with autoshim.enable(mine, builtin=True, devices=[device], strict=True, observe=False, verify=False, report=False):
    assert type(raised(x.to(device).exp)) is StrictError
with autoshim.enable(policy=[str(mine)], builtin=False, devices="privateuseone", verify=0.5, report=None):
    error = raised(over_budget, max_cpu_calls=0)
    assert type(error) is BudgetError and isinstance(error, AssertionError)
    assert type(raised(over_budget, max_bytes_to_host=4)) is BudgetError
with autoshim.enable(observe=True, report=False), autoshim.profile() as observed:
    x.to(device).digamma()
assert [row.route for row in observed.report.rows] == ["fallback"]
error = raised(autoshim.enable, "missing.toml")
assert type(error) is PolicyError and isinstance(error, ValueError) and isinstance(error, RuntimeError)

wrapped = autoshim.wrap(x.to(device))
assert isinstance(wrapped, ShimTensor) and wrapped.flip(-1).cpu().tolist() == [4, 2, 1]
assert autoshim.wrap(torch.nn.Linear(3, 2).to(device))(x.to(device)).shape == (2,)
autoshim.enable(verify=True, report=False)
autoshim.disable()

autoshim.enable(mine, report="report.json")
with autoshim.profile(max_cpu_calls=1, max_bytes_to_host=12) as region:
    torch.testing.assert_close(x.to(device).exp().cpu(), x.exp())
(row,) = region.report.rows
assert (row.op, row.route, row.reason, row.remedy, row.calls) == ("aten::exp", "cpu", "Mine, caf\u00e9.", "None.", 1)
assert (region.report.cpu_calls, region.report.bytes_to_host, region.report.bytes_to_device) == (1, 12, 12)
assert Path(row.sites[0].file).name == "program.py"

torch.testing.assert_close(x.to(device).var().cpu(), x.var())
assert (x.bfloat16().to(device) * 2).cpu().tolist() == [2, 4, 8]
torch.save(tensors(), "tensors.pt")
torch.save({"whole": tensors()["whole"], "half": tensors()["torch.bfloat16"]}, "weights.pt")
torch.save(tensors()["whole"], "legacy.pt", _use_new_zipfile_serialization=False)
Path("tensor.pickle").write_bytes(pickle.dumps(tensors()["torch.bfloat16"]))

cost = autoshim.report()
assert isinstance(cost, Report) and 0 < cost.share_of_calls < 1 and 0 <= cost.share_of_time <= 1
assert "digamma" in str(cost) and "digamma" in cost._repr_html_()
cost.print(by="line", file=io.StringIO())
cost.save("saved.json")
cost.save("saved.html")
assert Report.load("saved.json").to_dict() == cost.to_dict()
assert (cost + cost).cpu_calls == 2 * cost.cpu_calls
print("finished")
