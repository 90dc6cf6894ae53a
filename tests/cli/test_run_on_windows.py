"""What a Windows console and Windows paths do to the commands."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support import python, script

from autoshim.launch import windows

pytestmark = pytest.mark.directml

FOLDER = "R&D données 模型"


def in_a_console(folder, code_page, *arguments, env=None):
    """Run Python in a console of its own. Returns its status, and what the screen then shows."""
    source = f"""
        import ctypes, json, msvcrt, os, signal, subprocess, sys
        kernel32, Handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
        kernel32.SetConsoleOutputCP({code_page})
        kernel32.SetConsoleCtrlHandler(None, False)  # Whatever was inherited, Ctrl-C is heeded.
        signal.signal(signal.SIGINT, lambda *_: None)
        screen = os.open("CONOUT$", os.O_RDWR)
        status = subprocess.call([sys.executable, *sys.argv[1:]], stdout=screen, stderr=screen)
        text, handle = ctypes.create_unicode_buffer(1 << 16), Handle(msvcrt.get_osfhandle(screen))
        kernel32.ReadConsoleOutputCharacterW(handle, text, len(text) - 1, 0, ctypes.byref(ctypes.c_ulong()))
        print(json.dumps([status, " ".join(text.value.split())]))
    """
    driver = script(folder, source, "console.py")
    finished = python(driver, *arguments, cwd=folder, env=env, creationflags=subprocess.CREATE_NO_WINDOW)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


@pytest.mark.windows
def test_ctrl_c_reaches_the_script_once_and_the_command_still_reports(tmp_path):
    source = """
        import os, signal, time, torch, torch_directml
        torch.ones(2).to(torch_directml.device()).digamma()
        try:
            os.kill(0, signal.CTRL_C_EVENT)
            time.sleep(600)
        finally:
            time.sleep(1)
            print("cleaned up")
    """
    status, screen = in_a_console(tmp_path, 936, "-m", "autoshim", "run", script(tmp_path, source).name)
    assert status == 0xC000013A, screen  # STATUS_CONTROL_C_EXIT, as without autoshim.
    assert screen.count("KeyboardInterrupt") == 1 and "cleaned up" in screen and "digamma" in screen


@pytest.mark.windows
def test_ctrl_c_ends_a_probe_and_its_workers_and_keeps_its_results(tmp_path):
    source = """
        import multiprocessing, os, pathlib, signal, threading, time
        from autoshim.cli import main

        def interrupt(results=pathlib.Path("results.jsonl")):
            while not results.exists() or b'"op"' not in results.read_bytes():
                time.sleep(0.2)
            os.kill(0, signal.CTRL_C_EVENT)

        if __name__ == "__main__":
            threading.Thread(target=interrupt, daemon=True).start()
            status = main(["probe", "--jobs", "1", "--results", "results.jsonl"])
            print("status", status, "workers", multiprocessing.active_children())
    """
    _, screen = in_a_console(tmp_path, 1252, script(tmp_path, source).name)
    assert "status 130 workers []" in screen and "Traceback" not in screen, screen
    assert "op" in json.loads((tmp_path / "results.jsonl").read_text(encoding="utf-8").splitlines()[-1])


@pytest.mark.windows
@pytest.mark.parametrize(("options", "env"), [([], {}), (["-Xutf8"], {}), ([], {"PYTHONIOENCODING": "utf-8:replace"})])
def test_debug_shows_the_scripts_letters_in_a_console_of_another_code_page(tmp_path, options, env):
    program = script(tmp_path, "import sys; print('déjà vu', file=sys.stderr)")
    status, screen = in_a_console(tmp_path, 437, *options, "-m", "autoshim", "debug", program.name, env=env)
    assert status == 0 and "déjà vu" in screen


@pytest.mark.windows
def test_a_process_that_outlives_the_program_and_holds_its_costs_does_not_fail_the_command(tmp_path):
    source = """
        import os, subprocess, sys, time
        from subprocess import DEVNULL, PIPE
        from autoshim.launch import job
        from autoshim.reporting import journal

        if sys.argv[1:]:
            book = journal.Journal(job.Job.current().folder)
            book.amounts("process")
            print(os.getpid(), flush=True)
            time.sleep(600)
        daemon = subprocess.Popen([sys.executable, __file__, "daemon"], stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL)
        print(int(daemon.stdout.readline()))
    """
    finished = python("-m", "autoshim", "run", script(tmp_path, source))
    os.kill(int(finished.stdout), signal.SIGTERM)
    assert finished.returncode == 0, finished.stderr


#: ctypes handles the exception and raises OSError. The first is one that COM raises in healthy programs.
HANDLED = """
    import contextlib, ctypes, os, sys, torch, torch_directml, autoshim
    autoshim.enable()
    torch.ones(2).to(torch_directml.device()).neg()
    for code in (0x8001010D, 0xC0000005):
        with contextlib.suppress(OSError):
            ctypes.windll.kernel32.RaiseException(code, 0, 0, None)
    os.abort() if sys.argv[1:] else sys.exit(1)
"""


@pytest.mark.windows
@pytest.mark.parametrize("command", [[], ["-m", "autoshim", "run"], ["-m", "autoshim", "debug"]])
def test_a_handled_exception_is_no_crash(tmp_path, command):
    finished = python(*command, script(tmp_path, HANDLED))
    assert finished.returncode == 1 and "Traceback" not in finished.stderr
    assert "fatal exception" not in finished.stderr and "died" not in finished.stderr


@pytest.mark.windows
def test_a_crash_after_a_handled_exception_shows_its_own_stack_alone(tmp_path):
    said = python("-m", "autoshim", "run", script(tmp_path, HANDLED), "abort").stderr
    assert "Fatal Python error: Aborted" in said and 'script.py", line 8' in said and "fatal exception" not in said


@pytest.mark.parametrize("encoding", ["cp1252", "cp936"])
def test_a_path_with_spaces_and_other_letters_survives_any_code_page(tmp_path, encoding):
    (folder := tmp_path / FOLDER).mkdir()
    script(folder, '[[rule]]\nop = "tan"\nroute = "cpu"\nreason = "Größe 尺寸"', "règles.toml")
    source = "import os, torch, torch_directml; torch.ones(2).to(torch_directml.device()).tan(); os.abort()"
    program = script(folder, source, "训练.py")
    options = "--policy", folder / "règles.toml", "--report", folder / "报告.json"
    environment = {"PYTHONIOENCODING": encoding, **dict.fromkeys(["TMP", "TEMP", "TMPDIR"], str(folder))}
    finished = python("-m", "autoshim", "run", *options, program, env=environment)
    cause = "an abort, exit status 3" if sys.platform == "win32" else "SIGABRT"
    assert f"the program died ({cause})" in finished.stderr and "Traceback" not in finished.stderr
    (row,) = json.loads((folder / "报告.json").read_text(encoding="utf-8"))["rows"]
    assert (row["reason"], row["sites"][0]["file"]) == ("Größe 尺寸", str(program))


@pytest.mark.parametrize(
    ("word", "typed"),
    [("a.py", "a.py"), ("my a.py", '"my a.py"'), ("R&D\\a.py", '"R&D\\a.py"'), ("(x86)\\", '"(x86)\\\\"'), ("", '""')],
)
def test_a_suggested_command_keeps_each_word_whole_in_a_windows_shell(word, typed):
    assert windows.quoted(word) == typed
