"""`autoshim run` shims every process of an unedited program, and makes one report of them."""

import json
import signal
import sys

import pytest
from support import python, script

from autoshim.launch import journal

# One trip to the CPU for each call of `trip`, on any backend.
POLICY = '[[rule]]\nop = "tan"\nroute = "cpu"\n'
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

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            trip(10)
            return index

    if sys.argv[1:]:
        trip(1000)
    elif __name__ == "__main__":
        list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn"))
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # Leaving the block kills the worker.
            pool.apply(trip, [100])
        subprocess.run([sys.executable, __file__, "launched"], check=True)
        trip(1)
        if hasattr(os, "fork"):
            if not os.fork():
                sys.exit()
            os.wait()
"""


def test_workers_and_launched_scripts_are_in_one_report_and_nothing_counts_twice(run):
    finished, rows = run(CHILDREN)
    assert finished.returncode == 0, finished.stderr
    row = rows["aten::tan"]
    assert (row["calls"], row["bytes_to_host"], row["sites"][0]["calls"]) == (1111, 8888, 1111)
    assert finished.stderr.count("rerouted calls left the device") == 1


@pytest.mark.directml
def test_a_forked_worker_adds_its_own_costs(run):
    source = """
    import multiprocessing
    worker = multiprocessing.get_context(multiprocessing.get_all_start_methods()[0]).Process(target=trip, args=[10])
    if __name__ == "__main__":
        worker.start()
        worker.join()
        trip(1)
    """
    assert run(source)[1]["aten::tan"]["calls"] == 11


def test_a_script_may_set_the_environment_and_change_folder_before_it_imports_torch(run):
    first = "import os; os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'; os.chdir('..')"
    finished, rows = run("    trip(2); print(torch.get_num_threads()); 1 / 0", first=first)
    assert (finished.returncode, finished.stdout, rows["aten::tan"]["calls"]) == (1, "1\n", 2)
    assert "ZeroDivisionError" in finished.stderr


def test_a_scripts_own_enable_keeps_the_command_lines_options(run):
    finished, _ = run("    trip(1)", "--strict", first="import autoshim; autoshim.enable()")
    assert finished.returncode == 1 and "StrictError: aten::tan" in finished.stderr


def test_the_report_survives_ctrl_c(run):
    finished, rows = run("    import signal; trip(3); signal.raise_signal(signal.SIGINT)")
    assert rows["aten::tan"]["calls"] == 3 and "KeyboardInterrupt" in finished.stderr
    assert finished.returncode == -signal.SIGINT or sys.platform == "win32"


@pytest.mark.directml
def test_an_abort_leaves_the_line_the_report_and_a_pointer_to_debug(run):
    finished, rows = run('    trip(1)\n    torch.ones([2] * 6).to("privateuseone").argmax(1)', "--no-builtin")
    assert finished.returncode not in (0, 1) and rows["aten::tan"]["calls"] == 1
    assert 'script.py", line 9' in finished.stderr
    assert "autoshim debug --policy tan.toml --no-builtin script.py" in finished.stderr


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
