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
from autoshim.policy.model import FORMAT


def add(path: Path, entries: Sequence[str], header: str = f"format = {FORMAT}\n") -> list[str]:
    """Add the entries that the file lacks, and return those. A new file starts with `header`."""
    text = files.read_text(path, reader.MAX_BYTES, PolicyError) if path.exists() else ""
    known = [rule.table for rule in reader.parse(text, str(path)).rules]

    def is_new(entry: str) -> bool:
        return entry.strip() not in text and all(rule.table not in known for rule in reader.parse(entry, "new").rules)

    if new := list(filter(is_new, dict.fromkeys(entries))):
        files.edit(path, reader.MAX_BYTES, lambda own: with_entries(own if own.strip() else header, new, path))
    return new


def with_entries(text: str, entries: Sequence[str], path: Path) -> str:
    """The text with the entries added, checked."""
    if re.search("[\udc80-\udcff]", text):  # The file is in some code page, which may have no more than ASCII.
        entries = [re.sub(r"[^\0-\x7f]", lambda found: f"\\U{ord(found[0]):08x}", entry) for entry in entries]
    text = functools.reduce(_with_entry, entries, text.removesuffix("\n") + "\n")
    try:
        reader.parse(text, str(path))
    except PolicyError as error:
        raise PolicyError(f"{error}\nSo the file is unchanged. Add this by hand:\n\n" + "\n".join(entries)) from None
    return text


def _with_entry(text: str, entry: str) -> str:
    """At the end, unless it is for the CPU and the op has a learned rule, which would go on taking its calls."""
    ((kind, (table,)),) = tomlkit.parse(entry).unwrap().items()
    is_for_cpu = table.get("route") == "cpu"
    with contextlib.suppress(ValueError):  # tomlkit refuses some files that the reader forgives.
        document = tomlkit.parse(text)
        key = next((key for key in document if key.lower() == kind), kind)
        if isinstance(array := document.get(key), Array):  # Written as `rule = [...]`, which no table can follow.
            marks = [(other.get("op"), other.get("evidence")) == (table.get("op"), "learned") for other in array]
            array.insert([*marks, True].index(True) if is_for_cpu else len(array), tomlkit.value(writer.inline(table)))
            return document.as_string()
        entry = entry.replace(kind, key, 1)
    # Tables are added as text, since tomlkit would gather those of one kind and part them from their comments.
    opening = "".join(entry.splitlines(keepends=True)[:2])
    learned = re.search(rf'^{re.escape(opening)}(.+\n)*?evidence = "learned"', text, re.MULTILINE)
    if learned and is_for_cpu:
        return f"{text[: learned.start()]}{entry}\n{text[learned.start() :]}"
    return f"{text}\n{entry}"
