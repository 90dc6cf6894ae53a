"""`autoshim explain` takes the names that users write, and prints one table."""

import pytest
from support import script

from autoshim.cli import main
from autoshim.diagnosis.commands import tracing
from autoshim.diagnosis.isolation.trial import Target

pytestmark = pytest.mark.directml


def explained(name, capsys):
    assert main(["explain", name]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert text.count(" Route Reason ") == 1
    return text


@pytest.mark.parametrize(
    "name", ["lerp", "torch.lerp", "Tensor.lerp_", "x.lerp(y, 0.5)", "The operator 'aten::lerp.Scalar_out' is not"]
)
def test_an_op_gets_its_rules(name, capsys):
    assert "rewrite torch_directml has no kernel for it" in explained(name, capsys)


def test_overloads_with_different_rules_share_the_table(capsys):
    text = explained("div", capsys)
    assert "div.Tensor " in text and "div.Tensor_mode" in text


def test_a_conversion_gets_the_stand_ins(capsys):
    text = explained("Tensor.to", capsys)
    assert "bfloat16, float8 cast" in text and text.count("complex64") == 1


@pytest.mark.parametrize(
    ("name", "line"),
    [("float64", '* dtype = "float64" cpu'), ("x.double()", '* dtype = "float64" cpu'), ("bfloat16", "bfloat16 cast")],
)
def test_a_dtype_gets_its_stand_in_or_the_rules_that_name_it(name, line, capsys):
    assert line in explained(name, capsys)


@pytest.mark.parametrize("name", ["torch.load", "torch.jit.save", "torch.amp.autocast", "torch.inference_mode()"])
def test_what_is_not_an_op_gets_its_patch(name, capsys):
    assert "always patch Avoids" in explained(name, capsys)


def test_a_function_gets_the_ops_that_it_calls(capsys):
    text = explained("F.linear", capsys)
    assert "stays on the device" in text and "addmm" in text


def test_a_function_of_a_submodule_is_traced_too(capsys):
    assert "uses the CPU" in explained("torch.linalg.eigvals", capsys)


def test_a_sample_that_raises_is_not_called_fine(tmp_path, capsys):
    policy = script(tmp_path, '[[rule]]\nop = "addmm"\nroute = "error"\nreason = "Not today."', "policy.toml")
    assert main(["explain", "F.linear", "--policy", str(policy)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "raises in" in text and "Not today." in text and "stays on the device" not in text


def test_a_mistyped_name_gets_the_right_one(capsys):
    assert main(["explain", "F.interplate"]) == 2
    assert "'interpolate'" in capsys.readouterr().err


def test_functions_modules_and_optimizers_are_traced_forward_and_backward():
    wanted = {
        "interpolate": ("aten::upsample_bilinear2d_backward", "rewrite"),
        "linalg.svd": ("aten::_linalg_svd", "cpu"),
        "LSTM": ("aten::lstm.input", "rewrite"),
        "Upsample": ("aten::upsample_bilinear2d", "rewrite"),  # PyTorch has no samples of this module.
        "adamw": ("aten::lerp.Scalar", "rewrite"),
    }
    target = Target()
    with target.worker(seconds=300) as worker:
        for name, row in wanted.items():
            assert row in [(each.op, each.route) for each in worker.call(tracing.trace, target, name).report.rows]
