"""Reading and writing users' files: a bounded size, and no half-written result."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from autoshim.errors import AutoshimError

StrPath = str | os.PathLike[str]

_LINE_END = re.compile("\r\n?|\n")

_AS_CP1252 = "autoshim.cp1252"  # An error handler. Policy format 1 allows what Notepad used to save as "ANSI".


def _as_cp1252(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_CP1252, _as_cp1252)


def policy_paths(given: Iterable[StrPath], ambient: bool = True) -> list[Path]:
    """The user's policies in order: those given, then the ambient ones of `AUTOSHIM_POLICY` and `./autoshim.toml`."""
    found = list(given)
    if ambient:
        found += filter(None, os.environ.get("AUTOSHIM_POLICY", "").split(os.pathsep))
        found += filter(os.path.isfile, ["autoshim.toml"])
    return list(dict.fromkeys(Path(path).expanduser().resolve() for path in found))


def read_text(path: StrPath, max_bytes: int, error: type[AutoshimError] = AutoshimError) -> str:
    """Return a file's text with `\\n` line ends. Bytes that are no Unicode are read as Windows-1252."""
    data = _read_bytes(path, max_bytes, error)
    return _LINE_END.sub("\n", data.decode(json.detect_encoding(data), _AS_CP1252).lstrip("\ufeff"))


def write_text(path: StrPath, text: str) -> None:
    """Replace a file in one step, so that a crash leaves either the old text or the new."""
    _write_bytes(path, text.replace("\n", os.linesep).encode("utf-8", "backslashreplace"))


def edit(path: Path, max_bytes: int, change: Callable[[str], str]) -> None:
    """Replace a file's text with `change(text)`, in the file's own encoding and line ends. It need not exist."""
    data = _read_bytes(path, max_bytes, AutoshimError) if path.exists() else b""
    encoding: str = json.detect_encoding(data)
    if encoding in ("utf-16", "utf-32"):  # These would write this machine's byte order.
        encoding += "-le" if data[0] == 0xFF else "-be"
    whole = data.decode(encoding, "surrogateescape")  # Any other byte is written back as it was.
    body = whole.lstrip("\ufeff")
    before = _LINE_END.sub("\n", body)
    if (after := change(before)) != before:
        after = after.replace("\n", found[0] if (found := _LINE_END.search(body)) else os.linesep)
        _write_bytes(path, (whole.removesuffix(body) + after).encode(encoding, "surrogateescape"))


def _read_bytes(path: StrPath, max_bytes: int, error: type[AutoshimError]) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as cause:
        raise error(f"{path}: cannot be read: {cause.strerror}") from None
    if len(data) > max_bytes:
        raise error(f"{path}: is larger than the limit of {max_bytes >> 20} MiB")
    return data


def _write_bytes(path: StrPath, data: bytes) -> None:
    target = Path(path).resolve()
    draft = _draft_of(target)
    try:
        draft.write_bytes(data)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as cause:
        raise AutoshimError(f"{path}: cannot be written: {cause.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def require_writable(path: StrPath) -> Path:
    """Return the absolute path, or raise now what `write_text` would raise after the job has run."""
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        problem = "it is read-only" if target.is_file() else "it is a folder or a device, not a file"
        raise AutoshimError(f"{path}: cannot be written: {problem}")
    try:  # Not by `tempfile`, which on Windows tries one name after another, for hours, in a folder that is denied.
        _draft_of(target).touch()
        _draft_of(target).unlink()
    except OSError as cause:
        raise AutoshimError(f"{path}: cannot be written: {cause.strerror}") from None
    return target


def _draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name}.{os.getpid()}.tmp")


def nesting(document: object) -> int:
    """How many levels of tables and lists a parsed file has."""
    depth, level = 0, [document]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth
