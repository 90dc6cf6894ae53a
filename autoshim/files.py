"""Reading and writing users' files: a bounded size, and no half-written result."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from autoshim.errors import AutoshimError

StrPath = str | os.PathLike[str]

T = TypeVar("T")

PACKAGE = Path(__file__).parent
#: The folder of shipped policies. It is inside the package in a wheel, and beside the package in a checkout.
SHIPPED_POLICIES = PACKAGE / "policies" if (PACKAGE / "policies").is_dir() else PACKAGE.parent / "policies"

_PAUSES = (0.01, 0.04, 0.15, 0.3, 0.5, 1, 1)  # Seconds between tries at a file that another program holds.
_LINE_END = re.compile("\r\n?|\n")
_BYTE_ORDER_MARKS = b"\xef\xbb\xbf\xfe\xff\0"


def policy_paths(given: Iterable[StrPath], ambient: bool = True) -> list[Path]:
    """The user's policies in order: those given, then the ambient ones of `AUTOSHIM_POLICY` and `./autoshim.toml`."""
    found = list(given)
    if ambient:
        found += filter(None, os.environ.get("AUTOSHIM_POLICY", "").split(os.pathsep))
        found += filter(os.path.isfile, ["autoshim.toml"])
    return list(dict.fromkeys(Path(path).expanduser().resolve() for path in found))


def read_text(path: StrPath, max_bytes: int, error: type[AutoshimError] = AutoshimError) -> str:
    """Return a file's text with `\\n` line ends. Text that is not Unicode is read as Western European."""
    text, _ = _decode(_read_bytes(path, max_bytes, error))
    return _LINE_END.sub("\n", text.lstrip("\ufeff"))


def _decode(data: bytes) -> tuple[str, str]:
    """Return the text without its byte-order mark, and an encoding that turns the text back into the same bytes."""
    from bs4 import UnicodeDammit  # Slow to import, and most runs read no file of the user's.

    if not data.strip(_BYTE_ORDER_MARKS):  # The library would log a warning about an empty text.
        return "", "utf-8"
    decoded = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"])
    return str(decoded.unicode_markup), str(decoded.original_encoding)


def write_text(path: StrPath, text: str) -> None:
    """Replace a file in one step, so that a crash leaves either the old text or the new."""
    _write_bytes(path, text.replace("\n", os.linesep).encode("utf-8", "backslashreplace"))


def append_text(path: StrPath, text: str) -> None:
    """Add to the end of a file, which need not exist."""
    try:
        with _with_retries(lambda: open(path, "a", encoding="utf-8")) as file:
            file.write(text)
    except OSError as cause:
        raise AutoshimError(f"{path}: cannot be written: {cause.strerror}") from None


def edit(path: Path, max_bytes: int, change: Callable[[str, bool], str]) -> None:
    """Replace a file's text with `change(text, is_unicode)`, keeping its encoding and line ends.

    A missing file is created.
    """
    data = _read_bytes(path, max_bytes, AutoshimError) if path.exists() else b""
    text, encoding = _decode(data)
    text = text.lstrip("\ufeff")
    mark = data.removesuffix(text.encode(encoding)) if text else b""
    before = _LINE_END.sub("\n", text)
    if (after := change(before, encoding.startswith("utf"))) != before:
        after = after.replace("\n", found[0] if (found := _LINE_END.search(text)) else os.linesep)
        _write_bytes(path, mark + after.encode(encoding))


def _read_bytes(path: StrPath, max_bytes: int, error: type[AutoshimError]) -> bytes:
    try:
        with _with_retries(lambda: open(path, "rb")) as file:
            data = file.read(max_bytes + 1)
    except OSError as cause:
        raise error(f"{path}: cannot be read: {cause.strerror}") from None
    if len(data) > max_bytes:
        raise error(f"{path}: is larger than the limit of {max_bytes >> 20} MiB")
    return data


def _write_bytes(path: StrPath, data: bytes) -> None:
    target = Path(path).resolve()
    draft, is_kept = _draft_of(target), False
    try:
        draft.write_bytes(data)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        _with_retries(lambda: draft.replace(target))
    except OSError as cause:
        # Keep the temporary file if only the rename failed, which sets `filename2`. The file is then complete, and its
        # contents may have taken hours to compute.
        is_kept = isinstance(cause, PermissionError) and cause.filename2 is not None
        rescue = f". If another program has it open, close that. The new version is in {draft}" if is_kept else ""
        raise AutoshimError(f"{path}: cannot be written: {cause.strerror}{rescue}") from None
    finally:
        if not is_kept:
            _discard(draft)


def _with_retries(action: Callable[[], T]) -> T:
    """Retry an action, since Windows denies access to a file while a virus scanner or a sync client has it open."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def _discard(draft: Path) -> None:
    with contextlib.suppress(OSError):
        _with_retries(draft.unlink)


def require_writable(path: StrPath) -> Path:
    """Return the absolute path. Raises if `write_text` would fail, so that a job can check before it runs."""
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        problem = "it is read-only" if target.is_file() else "it is a folder or a device, not a file"
        raise AutoshimError(f"{path}: cannot be written: {problem}")
    try:  # `tempfile` is avoided: in a read-only folder on Windows, it keeps trying new names for hours.
        _draft_of(target).touch()
        _discard(_draft_of(target))
    except OSError as cause:
        raise AutoshimError(f"{path}: cannot be written: {cause.strerror}") from None
    return target


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.{os.getpid()}.tmp")


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """A temporary folder whose cleanup never raises.

    `TemporaryDirectory` can raise over a file that another process holds, even when told to ignore errors.
    """
    folder = tempfile.mkdtemp(prefix="autoshim-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def nesting(document: object) -> int:
    """How many levels of tables and lists a parsed file has."""
    depth, level = 0, [document]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
