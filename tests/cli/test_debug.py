"""`autoshim debug` names the op behind a crash, and `--learn` writes the rules that mend it. The crashes are real."""

import re

import pytest
from support import posix_signals, python, script

from autoshim.cli import main
from autoshim.policy import reader

pytestmark = pytest.mark.directml

PRELUDE = """\
    import os, sys, threading, torch, torch_directml
    device = torch_directml.device()
"""

CRASHES = """
    def work(place):
        torch.manual_seed(0)
        results = [torch.rand(2, 3).to(place).flip(-1)]  # flip
        results.append(torch.rand(4, 5).bfloat16().to(place) * 2)  # move
        weight = torch.rand(1, 1, 1, 1, 1, 3).to(place).requires_grad_()
        wide = weight.expand(2, 2, 2, 2, 2, 3)  # forward
        wide.flatten().square().sum().backward()  # backward
        def in_thread():
            results.append(torch.rand(2, 3, 2, 2, 2, 4).to(place).argmax(2))  # thread
        thread = threading.Thread(target=in_thread)
        thread.start()
        thread.join()
        return [result.cpu() for result in (*results, weight.grad)]

    torch.testing.assert_close(work(device), work("cpu"))
    print("right,", sys.stdin.read())
"""

OWN_RULES = '# Mine, with an é.\nformat = 1\n\n[[rule]]\nop = "tan"  # Keep this.\nroute = "cpu"\n'


def place_of(mark):
    """`script.py:N` for the line of `CRASHES` with this comment."""
    lines = (PRELUDE + CRASHES).splitlines()
    return "script.py:" + next(str(number) for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))


def sections(diagnosis):
    """A diagnosis by its labels, each with its text on one line."""
    found = re.findall(r"^  (\S.{10}) (.*(?:\n {14}.*)*)", diagnosis, re.MULTILINE)
    return {label.strip(): " ".join(text.split()) for label, text in found}


def test_each_crash_is_named_and_mended_and_the_learned_file_serves_a_plain_run(tmp_path):
    script(tmp_path, PRELUDE + CRASHES)
    script(tmp_path, OWN_RULES, "autoshim.toml")
    command = ["-m", "autoshim", "debug", "--no-builtin", "--learn", "autoshim.toml", "script.py"]
    learning = python(*command, cwd=tmp_path, input="piped")
    flip, move, backward, thread = map(sections, learning.stderr.split("autoshim: the program died")[1:])

    assert (flip["Op"], flip["Arguments"]) == ("aten::flip", "self = float32[2, 3], strides [3, 1] dims = [-1]")
    assert flip["Line"].startswith(place_of("flip"))

    assert move["Called by"].startswith("aten::_to_copy(self=cpu bfloat16[4, 5]")
    assert move["Line"].startswith(place_of("move")) and "cannot hold" in move["Meaning"]
    assert "aten::flip" in move["Last ops"]

    assert backward["Op"] == "aten::sum.dim_IntList" and "float32[2, 2, 2, 2, 2, 3]" in backward["Arguments"]
    assert backward["Line"].startswith(place_of("backward")) and backward["Forward"].startswith(place_of("forward"))
    assert backward["Backward of"] == "ExpandBackward0"

    assert thread["Op"] == "aten::argmax" and "float32[2, 3, 2, 2, 2, 4]" in thread["Arguments"]
    assert thread["Line"].startswith(place_of("thread")) and "DML_TENSOR_DIMENSION_COUNT_MAX" in thread["Backend"]

    assert (learning.returncode, learning.stdout) == (0, "right, piped\n")
    assert learning.stderr.count("rerunning the program") == 4

    assert (tmp_path / "autoshim.toml").read_text(encoding="utf-8").startswith(OWN_RULES)
    command = ["-m", "autoshim", "run", "--no-builtin", "script.py"]
    assert python(*command, cwd=tmp_path, input="again").stdout == "right, again\n"


@pytest.fixture
def tmp_path(tmp_path):
    """faulthandler's dumps have escapes in place of these letters."""
    (folder := tmp_path / "données 模型").mkdir()
    return folder


@pytest.fixture
def debug(tmp_path, monkeypatch, capfd):
    """Runs the command on a script, in this process. Returns its status, and what it and the script said."""

    def start(source, *options):
        monkeypatch.chdir(tmp_path)
        script(tmp_path, source)
        return main(["debug", "--no-builtin", *options, "script.py"]), capfd.readouterr().err

    return start


def test_a_crash_in_a_child_gets_a_rule_to_paste_and_a_script_without_the_data(debug, tmp_path):
    script(tmp_path, PRELUDE + "    torch.full([2] * 6, 123456.0).to(device).argmax(1)", "child.py")
    status, said = debug("import subprocess, sys; subprocess.run([sys.executable, 'child.py'])", "--repro", "bug.py")
    assert status == 1 and "a process that the program started died (aborted) in aten::argmax" in said
    assert sections(said)["Line"].startswith("child.py:3")
    assert 'op = "aten::argmax"\nwhen = { min_rank = 6' in said
    source = (tmp_path / "bug.py").read_text(encoding="utf-8")
    assert "dies too, without autoshim" in said and source in said
    assert "argmax" in source and "123456" not in source


FROZEN_NORM = """
    def slope(place):
        x = torch.arange(32.0).view(4, 8).sin().to(place).requires_grad_()
        normed = torch.nn.LayerNorm(8).requires_grad_(False).to(place)(x)
        normed.exp().sum().backward()
        return (x.grad * 2).cpu()

    torch.testing.assert_close(slope(device), slope("cpu"))
"""


def test_the_op_that_removes_the_device_is_named_and_mended_though_a_later_one_raises(debug, tmp_path):
    status, said = debug(PRELUDE + FROZEN_NORM, "--learn", "rules.toml")
    assert "the program lost the device in aten::native_layer_norm_backward" in said
    found = sections(said)
    assert "output_mask = [True, False, False]" in found["Arguments"] and found["Forward"].startswith("script.py:6")
    assert status == 0 and "finished on run 2" in said
    (rule,) = reader.read(tmp_path / "rules.toml").rules
    assert rule.table["op"] == "aten::native_layer_norm_backward"


def test_a_death_outside_any_op_blames_none_and_teaches_nothing(debug, tmp_path):
    source = """\
    import faulthandler; faulthandler.enable()  # As pytest does.
    torch.ones(2).to(device).neg()
    os.abort()
    """
    status, said = debug(PRELUDE + source, "--learn", "rules.toml")
    assert status and "outside any device op" in said and "no progress" in said
    assert sections(said).keys() == {"Line", "Last ops"} and sections(said)["Line"] == "script.py:5 os.abort()"
    assert not (tmp_path / "rules.toml").exists()


@posix_signals
def test_a_kill_is_told_from_a_crash(debug):
    status, said = debug(PRELUDE + "    torch.ones(2).to(device).neg(); os.kill(os.getpid(), 9)")
    assert status == 137 and "killed by SIGKILL outside any device op" in said
    assert "aten::neg" in sections(said)["Last ops"] and "[[rule]]" not in said


def test_a_program_that_does_not_crash_keeps_its_status(debug):
    status, said = debug("import torch; raise SystemExit(3)")  # On Windows, an abort has this status too.
    assert status == 3 and "nothing crashed" in said


def test_the_script_for_a_bug_report_does_not_overwrite_the_program(debug):
    status, said = debug("", "--repro", "script.py")
    assert status == 2 and "would overwrite" in said
