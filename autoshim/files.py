"""Reading and writing users' files: any encoding that an editor saves, a bounded size, no half-written result."""

from __future__ import annotations

import codecs
import os
from collections.abc import Iterable
from pathlib import Path

from autoshim.errors import AutoshimError

StrPath = str | os.PathLike[str]

_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def policy_paths(given: Iterable[StrPath], ambient: bool = True) -> list[Path]:
    """The user's policies in order: those given, then the ambient ones of `AUTOSHIM_POLICY` and `./autoshim.toml`."""
    found = list(given)
    if ambient:
        found += filter(None, os.environ.get("AUTOSHIM_POLICY", "").split(os.pathsep))
        found += filter(os.path.isfile, ["autoshim.toml"])
    return list(dict.fromkeys(Path(path).expanduser().resolve() for path in found))


def read_text(path: StrPath, max_bytes: int, error: type[AutoshimError] = AutoshimError) -> str:
    """Return a file's text with `\\n` line ends, or raise `error` with the file and the cause."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as cause:
        raise error(f"{path}: cannot be read: {cause.strerror}") from None
    if len(data) > max_bytes:
        raise error(f"{path}: is larger than the limit of {max_bytes >> 20} MiB")
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise error(f"{path}: is not a text file; save it as UTF-8")


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    if b"\0" in data[:2]:
        return ("utf-16-be" if data[0] == 0 else "utf-16-le",)
    return ("utf-8", "cp1252")


def write_text(path: StrPath, text: str) -> None:
    """Replace a file in one step, so that a crash leaves either the old text or the new."""
    target = Path(path).resolve()
    draft = _draft_of(target)
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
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
