"""Which of Windows' exit statuses and of faulthandler's dumps mean a crash."""

import pytest

from autoshim.diagnosis.crash import analysis
from autoshim.launch.process import Ending


@pytest.mark.parametrize(
    ("status", "is_abrupt", "crash"),
    [
        (0xE06D7363, False, "an uncaught C++ exception, 0xE06D7363"),
        (0xC0000006, False, "a page that could not be read, 0xC0000006"),
        (0xC0000096, False, "an unhandled exception, 0xC0000096"),
        (0x887A0005, True, "an unhandled exception, 0x887A0005"),
        (0x887A0005, False, None),  # A program may pass an HRESULT to `sys.exit`.
        (0xC000013A, True, None),  # Ctrl-C
        (0xFFFFFFFF, True, None),  # `os._exit(-1)`
        (1, True, None),
    ],
)
def test_an_exit_status_is_told_from_a_crash(status, is_abrupt, crash):
    assert Ending(status, 1, is_abrupt=is_abrupt).crash == crash


def dump(exception, line):
    stack = f'Current thread 0x00000020 (most recent call first):\n  File "a.py", line {line} in f\n'
    return f"Windows fatal exception: {exception}\n\n{stack}"


@pytest.mark.parametrize(
    ("text", "status", "stack"),
    [
        (dump("code 0x8001010d", 1), 1, None),
        (dump("code 0x8001010d", 1), 0xC0000409, ()),
        (dump("code 0x8001010d", 1) + dump("access violation", 2), 0xC0000005, (("a.py", 2),)),
    ],
    ids=["an ordinary failure", "a crash that leaves no dump", "a crash"],
)
def test_the_dump_of_a_handled_exception_is_not_taken_for_the_crash(tmp_path, text, status, stack):
    (tmp_path / "7.stack").write_text(text, encoding="utf-8")
    crash = analysis.examine(tmp_path, Ending(status, 7))
    assert (crash and crash.stack) == stack
