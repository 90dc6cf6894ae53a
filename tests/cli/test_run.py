"""`autoshim run` shims every process of an unedited program, and makes one report of them."""

import json
import os
import signal
import sys

import pytest
from support import python, script

from autoshim.reporting import journal

# One trip to the CPU for each call of `trip`, on any backend.
POLICY = '[[rule]]\nop = "tan"\nroute = "cpu"\n'
# A suite that a shell starts in the background has SIGINT ignored, and its children inherit that.
HEED_CTRL_C = "signal.signal(signal.SIGINT, signal.default_int_handler)"
PRELUDE = """
    import {backend}
    import torch

    def trip(count):
        for _ in range(count):
            torch.ones(2).to("{device}").tan()
"""


@pytest.fixture
def run(tmp_path, backend, device):
    """Runs a script after the prelude. Returns the finished process, and the rows of its report by op."""

    def start(source, *options, first=""):
        prelude = PRELUDE.format(backend=backend.name, device=device)
        script(tmp_path, f"    {first}{prelude}{source}")
        script(tmp_path, POLICY, "tan.toml")
        command = ["-m", "autoshim", "run", "--policy", "tan.toml", "--report", "report.json", *options, "script.py"]
        finished = python(*command, cwd=tmp_path)
        rows = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["rows"]
        return finished, {row["op"]: row for row in rows}

    return start


CHILDREN = """
    import multiprocessing, os, subprocess, sys
    from concurrent.futures import ThreadPoolExecutor

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            trip(10)
            return index

    if sys.argv[1:]:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(trip, [125] * 8))
    elif __name__ == "__main__":
        with multiprocessing.Pool(1) as pool:  # It forks where that is the default. Leaving the block kills it.
            pool.apply(trip, [100])
        list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn"))
        subprocess.run([sys.executable, __file__, "launched"], check=True)
        trip(1)
        if hasattr(os, "fork"):
            if not os.fork():
                sys.exit()
            os.wait()
"""


@pytest.mark.directml
def test_workers_threads_and_launched_scripts_are_in_one_report_and_nothing_counts_twice(run):
    finished, rows = run(CHILDREN)
    assert finished.returncode == 0, finished.stderr
    row = rows["aten::tan"]
    assert (row["calls"], row["bytes_to_host"], row["sites"][0]["calls"]) == (1111, 8888, 1111)
    assert finished.stderr.count("ran on the CPU and took") == 1


@pytest.mark.parametrize("options", [[], ["--full-report"]])
def test_an_op_that_stayed_on_the_device_is_printed_only_on_request_and_always_saved(run, options, device, tmp_path):
    script(tmp_path, '[[rule]]\nop = "lerp"\nroute = "rewrite"', "autoshim.toml")
    finished, rows = run(f'    x = torch.ones(2).to("{device}"); x.lerp(x, 0.5); trip(1)', *options)
    assert rows.keys() == {"aten::lerp.Scalar", "aten::tan"}
    assert "1 call ran on the CPU" in finished.stderr and ("lerp" in finished.stderr) == bool(options)


def test_a_script_may_set_the_environment_and_change_folder_and_its_report_survives_ctrl_c(run):
    first = "import os, signal; os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '2'; os.chdir('..')"
    first += f"; {HEED_CTRL_C}"
    finished, rows = run("    trip(3); print(torch.get_num_threads()); signal.raise_signal(signal.SIGINT)", first=first)
    assert (finished.stdout, rows["aten::tan"]["calls"]) == (f"{min(os.cpu_count(), 2)}\n", 3)
    assert "KeyboardInterrupt" in finished.stderr
    assert finished.returncode == -signal.SIGINT or sys.platform == "win32"


@pytest.mark.directml
@pytest.mark.parametrize(
    ("source", "is_kept"),
    [
        (f"import signal; {HEED_CTRL_C}; signal.raise_signal(signal.SIGINT)", True),
        ("import torch; raise SystemExit('no such data set')", True),
        ("def (", True),
        ("pass", False),
    ],
)
def test_a_run_that_is_cut_short_with_nothing_to_report_keeps_the_old_report(tmp_path, source, is_kept):
    old = script(tmp_path, "yesterday's", "report.json")
    finished = python("-m", "autoshim", "run", "--report", old, script(tmp_path, source))
    assert (old.read_text(encoding="utf-8") == "yesterday's") == ("was kept" in finished.stderr) == is_kept


@pytest.mark.vulkan
def test_ctrl_c_keeps_the_old_report_under_enable_too(tmp_path):
    old = script(tmp_path, "yesterday's", "report.json")
    python("-c", "import autoshim; autoshim.enable(report='report.json'); raise KeyboardInterrupt", cwd=tmp_path)
    assert old.read_text(encoding="utf-8") == "yesterday's"


@pytest.mark.directml
def test_a_scripts_own_enable_keeps_the_commands_options_and_both_reports_survive_an_exception(run, tmp_path):
    source = '    x = torch.ones(2).to("privateuseone"); x.lerp(x, 0.5); trip(1)'
    finished, rows = run(source, "--strict", first="import autoshim; autoshim.enable(report='own.json')")
    assert finished.returncode == 1 and "StrictError: aten::tan" in finished.stderr
    own = json.loads((tmp_path / "own.json").read_text(encoding="utf-8"))["rows"]
    assert list(rows) == [row["op"] for row in own] == ["aten::lerp.Scalar"]


@pytest.mark.directml
def test_an_abort_leaves_the_line_the_report_and_a_pointer_to_debug(run):
    finished, rows = run('    trip(1)\n    torch.ones([2] * 6).to("privateuseone").argmax(1)', "--no-builtin")
    assert finished.returncode not in (0, 1) and rows["aten::tan"]["calls"] == 1
    assert 'script.py", line 9' in finished.stderr
    assert "autoshim debug --policy tan.toml --no-builtin --learn autoshim.toml script.py" in finished.stderr


@pytest.mark.directml
def test_an_abort_under_enable_leaves_the_line(tmp_path):
    source = """\
        import autoshim, torch, torch_directml
        autoshim.enable(builtin=False)
        torch.ones(3).to(torch_directml.device()).flip(-1)
    """
    assert 'script.py", line 3' in python(script(tmp_path, source)).stderr


def test_a_journal_grows_past_one_page(tmp_path):
    book = journal.Journal(str(tmp_path))
    for line in range(2000):
        book.amounts("row", ("aten::tan", "cpu", "é" * 20, "", ""), ("a.py", line))[0] += 2
    (row,) = journal.read(tmp_path).rows
    assert (row.calls, len(row.sites), row.reason) == (4000, 2000, "é" * 20)
