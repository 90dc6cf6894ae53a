"""Placeholders for features that cannot work on torch 2.4. Libraries can import them, and using one raises."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from autoshim.backports import libraries
from autoshim.backports.backporter import Backporter
from autoshim.errors import AutoshimError

_FLEX_ADVICE = ' Choose another kind of attention, such as attn_implementation="sdpa".'


def refused(name: str, advice: str = "", constructors: Sequence[str] = ()) -> type:
    """A placeholder for a class or a function. `isinstance` and annotations can name it, and any call of it raises."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise AutoshimError(f"{name} needs a later torch than {torch.__version__}, and has no backport.{advice}")

    return type(name, (), dict.fromkeys(("__new__", *constructors), refuse))


_FLEX_ATTENTION = {
    name: refused(name, _FLEX_ADVICE)
    for name in ("flex_attention", "create_block_mask", "create_mask", "and_masks", "or_masks", "noop_mask")
} | {"BlockMask": refused("BlockMask", _FLEX_ADVICE, ["from_kv_blocks"])}


def install(patcher: Backporter) -> None:
    patcher.add_module("torch.nn.attention.flex_attention", _DEFAULT_SPARSE_BLOCK_SIZE=128, **_FLEX_ATTENTION)
    if unusable := libraries.unusable():
        _hide(patcher, unusable)


def _hide(patcher: Backporter, reasons: dict[str, str]) -> None:
    """Keep libraries from finding packages whose import would fail. An explicit import raises, with the reason."""

    class Finder:
        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> None:
            if name in reasons:
                raise ModuleNotFoundError(reasons[name], name=name)

    def find_spec(original: Any, name: str, package: str | None = None) -> Any:
        return None if name in reasons else original(name, package)

    patcher.extend(importlib.util, "find_spec", find_spec)
    sys.meta_path.insert(0, Finder)
    patcher.undo.callback(sys.meta_path.remove, Finder)
