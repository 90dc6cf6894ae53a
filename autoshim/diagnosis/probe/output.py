"""The policy file that a probe writes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from autoshim import files
from autoshim.backend import Backend
from autoshim.errors import AutoshimError, PolicyError
from autoshim.policy import Policy, reader, to_toml
from autoshim.policy.model import FORMAT

_ANY_ENTRIES = to_toml({"op": "add", "route": "cpu"}) + to_toml({"dtype": "bfloat16", "store": "host"}, "stand_in")


class Output:
    """A file that exists is kept: its rules are in force during the probe, and the new ones follow them."""

    def __init__(self, path: Path) -> None:
        self.path = files.require_writable(path)
        self._earlier = files.read_text(path, reader.MAX_BYTES, PolicyError).strip() if self.path.exists() else ""
        self._policy = reader.parse(self._earlier, str(path))
        try:
            reader.parse(f"{self._earlier}\n{_ANY_ENTRIES}", str(path))
        except PolicyError:
            raise PolicyError(
                f"{path}: cannot be added to: write its entries as [[rule]], not as rule = [...]"
            ) from None

    @property
    def as_policy(self) -> tuple[str, ...]:
        return (str(self.path),) if self._earlier else ()

    def require_for(self, backend: Backend) -> None:
        if not Policy.merge([self._policy], backend).files:
            raise AutoshimError(f"{self.path} is for {', '.join(self._policy.backends)}, and the device is {backend}'s")

    def write(self, backend: Backend, entries: Sequence[str]) -> None:
        head = f"# Written by `autoshim probe` for {backend} {backend.version}.\n"
        head += f'format = {FORMAT}\nbackend = "{backend}"'
        if entries or not self._earlier:
            files.write_text(self.path, "\n".join([(self._earlier or head) + "\n", *entries]))
