"""Adding entries to a user's policy. Its comments, order, encoding and line ends stay as they are."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Sequence
from pathlib import Path

import tomlkit
from tomlkit.items import Array

from autoshim import files
from autoshim.errors import PolicyError
from autoshim.policy import reader, writer


def add(path: Path, entries: Sequence[str], header: str = "") -> list[str]:
    """Add the entries that the file lacks, and return those. A new file starts with `header`."""
    text = files.read_text(path, reader.MAX_BYTES, PolicyError) if path.exists() else ""
    known = [rule.table for rule in reader.parse(text, str(path)).rules]

    def is_new(entry: str) -> bool:
        return entry.strip() not in text and all(rule.table not in known for rule in reader.parse(entry, "new").rules)

    def change(own: str, is_unicode: bool) -> str:
        added = new if is_unicode else list(map(_as_ascii, new))
        return with_entries(own if own.strip() else header or writer.header(), added, path)

    if new := list(filter(is_new, dict.fromkeys(entries))):
        files.edit(path, reader.MAX_BYTES, change)
    return new


def _as_ascii(entry: str) -> str:
    """Escape non-ASCII characters, since ASCII is all that the Windows code pages have in common."""
    return re.sub(r"[^\0-\x7f]", lambda found: f"\\U{ord(found[0]):08x}", entry)


def with_entries(text: str, entries: Sequence[str], path: Path) -> str:
    """Return the policy's text with the entries added. Raises if the result does not parse."""
    text = functools.reduce(_with_entry, entries, text.removesuffix("\n") + "\n")
    try:
        reader.parse(text, str(path))
    except PolicyError as error:
        raise PolicyError(f"{error}\nSo the file is unchanged. Add this by hand:\n\n" + "\n".join(entries)) from None
    return text


def _with_entry(text: str, entry: str) -> str:
    """Append an entry. A `cpu` rule goes before the op's learned rule instead, since the first match wins."""
    ((kind, (table,)),) = tomlkit.parse(entry).unwrap().items()
    is_for_cpu = table.get("route") == "cpu"
    with contextlib.suppress(ValueError):  # tomlkit refuses some files that the reader forgives.
        document = tomlkit.parse(text)
        key = next((key for key in document if key.lower() == kind), kind)
        # The file uses an inline array, `rule = [...]`, which `[[rule]]` cannot extend.
        if isinstance(array := document.get(key), Array):
            marks = [(other.get("op"), other.get("evidence")) == (table.get("op"), "learned") for other in array]
            array.insert([*marks, True].index(True) if is_for_cpu else len(array), writer.item(table))
            return document.as_string()
        entry = entry.replace(kind, key, 1)
    # The entry is spliced into the text: tomlkit would move tables of one kind together, away from their comments.
    opening = "".join(entry.splitlines(keepends=True)[:2])
    learned = re.search(rf'^{re.escape(opening)}(.+\n)*?evidence = "learned"', text, re.MULTILINE)
    if learned and is_for_cpu:
        return f"{text[: learned.start()]}{entry}\n{text[learned.start() :]}"
    return f"{text}\n{entry}"
