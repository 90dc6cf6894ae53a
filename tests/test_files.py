"""Windows denies access to a file that another program has open, as a virus scanner has each new one for a moment."""

import threading

import pytest

from autoshim import files
from autoshim.errors import AutoshimError

pytestmark = pytest.mark.windows


@pytest.fixture
def target(tmp_path):
    files.write_text(tmp_path / "report.json", "old")
    return tmp_path / "report.json"


def contents(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir()}


@pytest.mark.parametrize(
    "write", [lambda path: files.write_text(path, "new"), lambda path: files.edit(path, 9, lambda *_: "new")]
)
def test_a_file_that_is_held_for_a_moment_is_replaced(target, write):
    threading.Timer(0.3, target.open("rb").close).start()
    write(target)
    assert contents(target.parent) == {"report.json": "new"}


def lock_for_a_moment(path):
    import _winapi

    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    threading.Timer(0.3, _winapi.CloseHandle, [handle]).start()


def test_a_file_that_is_locked_for_a_moment_is_added_to_and_read(target):
    lock_for_a_moment(target)
    files.append_text(target, "er")
    lock_for_a_moment(target)
    assert files.read_text(target, 9) == "older"


def test_if_it_stays_held_both_versions_are_kept_and_the_error_names_the_new_one(target):
    with target.open("rb"), pytest.raises(AutoshimError, match="another program") as raised:
        files.write_text(target, "new")
    found = contents(target.parent)
    assert found.pop("report.json") == "old"
    ((name, text),) = found.items()
    assert text == "new" and name in str(raised.value)
