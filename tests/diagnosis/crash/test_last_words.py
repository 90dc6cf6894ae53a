"""A fatal message is found in every form in which c10's logger and the C++ runtimes write it."""

import pytest

from autoshim.diagnosis.crash.last_words import fatal_message

CHECK = "Check failed: sizes[i] <= 5 (6 vs. 5) [a:1] b"


@pytest.mark.parametrize("day", [1, 9, 10, 31])
@pytest.mark.parametrize("month", range(1, 13))
def test_a_failed_check_is_found_in_every_month(month, day):
    date = month * 100 + day
    stderr = f"[W{date} 00:00:00.000000000 a.cpp:1] Slow.\n[F{date} 08:09:05.000012345 dml_util.cc:118] {CHECK}\n"
    assert fatal_message(stderr) == CHECK


@pytest.mark.parametrize(
    "line",
    [
        "[rank1]:[F101 08:09:05.000000000 dml_util.cc:118] ",
        " 40%|####      | 4/10 [00:01<00:02][F1231 23:59:59.999999999 dml_util.cc:118] ",
        "[F dml_util.cc:118] ",
        "terminate called after throwing an instance of 'c10::Error'\n  what():  ",
        "libc++abi: terminating due to uncaught exception of type c10::Error: ",
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_other_forms(line, end):
    assert fatal_message(f"Epoch 1{end}{line}{CHECK}{end}Fatal Python error: Aborted{end}") == CHECK


def test_a_programs_own_brackets_are_no_message():
    assert fatal_message("[F1 score] 0.5\n[Fold 3] done\n") == ""
