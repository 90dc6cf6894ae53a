"""Each example fails or falls back as its story says, and is cured. The README's code runs."""

import re

import pytest
from support import ROOT, python, script

pytestmark = pytest.mark.directml

#: What the bare backend prints, and whether it gets to the end.
BARE = {
    "nadam_residual_net": ("aten::lerp.Scalar_out", True),
    "float64_class_weights": ("Error", False),
    "frame_interpolation": ("Check failed: rank <= DML_TENSOR_DIMENSION_COUNT_MAX", False),
    "rotary_tables": ("Error", False),
    "lerp_zero_dim": ("aten::lerp.Scalar_out", True),
}


@pytest.mark.without_float64
@pytest.mark.parametrize("name", BARE)
def test_an_example_gives_the_cpus_answer(name):
    done = python(ROOT / "examples" / f"{name}.py")
    assert done.returncode == 0, done.stderr
    assert "The same as on the CPU." in done.stdout
    assert "fall back" not in done.stderr


@pytest.mark.parametrize("name", BARE)
def test_an_example_shows_its_failure_bare(name):
    done = python(ROOT / "examples" / f"{name}.py", "--bare")
    message, finishes = BARE[name]
    assert message in done.stderr
    assert (done.returncode == 0) == finishes


def test_a_pretrained_language_model_gives_the_cpus_tokens():
    done = python("-m", "autoshim", "run", "--strict", ROOT / "examples" / "language_model.py")
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout and "The same as on the CPU." in done.stdout


def test_the_readmes_python_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    done = python(script(tmp_path, "\n".join(blocks)), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "lerp" in done.stderr
