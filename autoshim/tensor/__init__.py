"""ShimTensor."""

from typing import Any


def install(installation: Any) -> None:
    raise NotImplementedError


def wrap(tensor_or_module: Any, router_for: Any) -> Any:
    raise NotImplementedError
