"""Policy entries as TOML text, ready to paste."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any


def to_toml(table: Mapping[str, Any], kind: str = "rule") -> str:
    """One `[[rule]]`, `[[stand_in]]` or `[[patch]]`. Empty values are left out."""
    lines = [f"{key} = {inline(value)}" for key, value in table.items() if value not in ("", {}, None)]
    return "\n".join([f"[[{kind}]]", *lines]) + "\n"


def inline(value: Any) -> str:
    """One value on one line."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{key} = {inline(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    if isinstance(value, float):
        return repr(value)  # Python and TOML agree on `inf` and `nan`, where JSON does not.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
