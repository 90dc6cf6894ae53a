"""The meanings of backends' error texts. They are in TOML files, so they can be read without loading the backend."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CODE_PAGE = "mbcs" if sys.platform == "win32" else "utf-8"


@dataclass(frozen=True)
class Message:
    meaning: str
    advice: str = ""
    fatal: bool = False
    out_of_memory: bool = False
    device_lost: bool = False
    text: Sequence[str] = ()
    hresult: Sequence[int] = ()

    def spellings(self) -> Iterator[str]:
        yield from self.text
        for code in self.hresult:
            yield from (f"{code:08x}", str(ctypes.c_int32(code).value), str(code))

    def matches(self, text: str) -> bool:
        # An error code must not match inside a longer number.
        if any(re.search(rf"(?<!\d){re.escape(word)}(?!\d)", text, re.IGNORECASE) for word in self.spellings()):
            return True
        # Windows' text for a code can be as common as "Not implemented", so it must match the whole first line.
        said = _first_line(re.sub("^(RuntimeError|UnicodeDecodeError): ", "", text))
        return sys.platform == "win32" and any(
            said == _first_line(ctypes.FormatError(ctypes.c_int32(code).value)) for code in self.hresult
        )


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].rstrip(". \r")


@functools.cache
def known(folder: str) -> tuple[Message, ...]:
    """The messages of the backend that has this folder in `autoshim/backends`, and then those of any backend."""
    backends = Path(__file__).parent
    paths = [path for each in dict.fromkeys([folder, ""]) if (path := backends / each / "messages.toml").is_file()]
    return tuple(Message(**table) for path in paths for table in tomllib.loads(path.read_text("utf-8"))["message"])


def find(text: str, folder: str) -> Message | None:
    """What a backend means by an error or a last line, if that is known."""
    return next((each for each in known(folder) if each.matches(text)), None)


def decode(localized: bytes) -> str:
    """Decode an error text from Windows. It is in the user's code page, which a plugin wrongly reads as UTF-8."""
    return localized.decode(CODE_PAGE, "replace").strip()
