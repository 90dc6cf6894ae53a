"""The policy file that a probe writes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from autoshim import files
from autoshim.backends.base import Backend
from autoshim.errors import AutoshimError, PolicyError
from autoshim.policy import Policy, reader
from autoshim.policy.model import FORMAT


class Output:
    """A file that exists is kept: its rules are in force during the probe, and the new ones follow them."""

    def __init__(self, path: Path) -> None:
        self.path = files.require_writable(path)
        self._earlier = files.read_text(path, reader.MAX_BYTES, PolicyError).strip() if self.path.exists() else ""
        self._policy = reader.parse(self._earlier, str(path))

    @property
    def as_policy(self) -> tuple[str, ...]:
        return (str(self.path),) if self._earlier else ()

    def require_for(self, backend: Backend) -> None:
        if not Policy.merge([self._policy], backend).files:
            raise AutoshimError(f"{self.path} is for {', '.join(self._policy.backends)}, and the device is {backend}'s")

    def write(self, backend: Backend, entries: Sequence[str]) -> None:
        head = (
            f'# Written by `autoshim probe` for {backend} {backend.version}.\nformat = {FORMAT}\nbackend = "{backend}"'
        )
        text = "\n".join([(self._earlier or head) + "\n", *entries])
        reader.parse(text, str(self.path))  # A file that says `rule = [...]` cannot be added to.
        files.write_text(self.path, text)
