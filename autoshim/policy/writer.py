"""Policy entries as TOML text, ready to paste. tomlkit is imported on use, since `enable()` must be quick."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autoshim.policy.model import FORMAT


def header(comment: str = "", **keys: str) -> str:
    """The first lines of a new policy."""
    import tomlkit

    document = tomlkit.document()
    if comment:
        document.add(tomlkit.comment(comment))
    document.update({"format": FORMAT, **keys})
    return document.as_string()


def to_toml(table: Mapping[str, Any], kind: str = "rule") -> str:
    """One `[[rule]]`, `[[stand_in]]` or `[[patch]]`. Empty values are left out."""
    import tomlkit

    entry, entries = tomlkit.table(), tomlkit.aot()
    entry.update({key: item(value) for key, value in table.items() if value not in ("", {}, None)})
    entries.append(entry)
    return tomlkit.dumps({kind: entries})


def inline(value: Any) -> str:
    """One value on one line."""
    return item(value).as_string()


def item(value: Any) -> Any:
    """A value for tomlkit, in which each table is an inline one."""
    import tomlkit

    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.add(tomlkit.ws(" "))
        table.update({key: item(each) for key, each in value.items()})
        return table.add(tomlkit.ws(" "))
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(item, value))
        return array
    return tomlkit.item(value)
