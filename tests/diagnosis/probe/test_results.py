import json

import pytest

from autoshim.diagnosis.isolation.trial import Outcome
from autoshim.diagnosis.probe import summary
from autoshim.diagnosis.probe.results import Result, Results
from autoshim.errors import AutoshimError

SETTINGS = {"backend": "some_backend 1.0", "seed": 0}


def results(**counts):
    statuses = [status for status, count in counts.items() for _ in range(count)]
    return [Result("add", "float32", index, "float32[2]", Outcome(status)) for index, status in enumerate(statuses)]


@pytest.fixture
def path(tmp_path):
    kept = Results(tmp_path / "results.jsonl", **SETTINGS)
    for result in results(right=2):
        kept.add(result)
    return tmp_path / "results.jsonl"


def test_a_line_cut_short_by_a_kill_costs_only_its_own_sample(path):
    path.write_bytes(path.read_bytes()[:-20])
    first, second = results(right=2)
    resumed = Results(path, **SETTINGS)
    assert (resumed.get(first.key), resumed.get(second.key), resumed.damaged) == (first, None, 1)
    resumed.add(second)
    assert Results(path, **SETTINGS).get(second.key) == second


@pytest.mark.parametrize("damage", [{"status": "fine"}, {"index": [1]}, {"retried": [7]}, {"on_device": "yes"}])
def test_a_line_that_makes_no_sense_is_not_trusted(path, damage):
    *lines, last = path.read_text(encoding="utf-8").splitlines()
    path.write_text("\n".join([*lines, json.dumps(json.loads(last) | damage), "[" * 100_000, ""]), encoding="utf-8")
    resumed = Results(path, **SETTINGS)
    assert (resumed.get(("add", "float32", 1)), resumed.damaged) == (None, 2)


@pytest.mark.parametrize("content", [b"notes\n", b"\x80\xff\x00\x01", b"[1, 2]\n", b'{"format": 1, "rows": []}\n'])
def test_another_kind_of_file_is_refused_and_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(AutoshimError, match="is not a results file"):
        Results(path, **SETTINGS)
    assert path.read_bytes() == content


def test_results_from_other_settings_are_not_mixed_in(path):
    with pytest.raises(AutoshimError, match="cannot be resumed: seed was 0"):
        Results(path, **SETTINGS | {"seed": 1})


@pytest.mark.parametrize(
    ("counts", "shortfall"),
    [
        ({"right": 199, "wrong": 1}, None),
        ({"right": 198, "raised": 1}, "99.49% of the samples are right, and the target is 99.5%"),
        ({"right": 999, "aborted": 1}, "1 of the samples kill or hang the process"),
        ({"right": 999, "hung": 1, "untried": 1}, "2 of the samples kill or hang the process"),
    ],
)
def test_a_target_is_missed_by_too_few_right_or_by_any_crash(counts, shortfall):
    assert summary.shortfall(results(**counts), 99.5) == shortfall
