"""The policy file that a probe writes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from autoshim import files
from autoshim.backends.base import Backend
from autoshim.errors import AutoshimError, PolicyError
from autoshim.policy import Policy, editor, reader, to_toml, writer

_ANY_ENTRIES = [to_toml({"op": "add", "route": "cpu"}), to_toml({"dtype": "bfloat16", "store": "host"}, "stand_in")]


class Output:
    """The policy file named by `--out`.

    If it exists, its rules apply during the probe and new rules are added to it.
    """

    def __init__(self, path: Path) -> None:
        self.path = files.require_writable(path)
        self.as_policy = (str(self.path),) if self.path.exists() else ()
        text = files.read_text(path, reader.MAX_BYTES, PolicyError) if self.as_policy else ""
        self._policy = reader.parse(text, str(path))
        try:
            editor.with_entries(text, _ANY_ENTRIES, path)
        except PolicyError:
            raise PolicyError(f"{path}: cannot be added to: start each entry with [[rule]] or [[stand_in]]") from None

    def require_for(self, backend: Backend) -> None:
        if not Policy.merge([self._policy], backend).files:
            raise AutoshimError(f"{self.path} is for {', '.join(self._policy.backends)}, and the device is {backend}'s")

    def write(self, backend: Backend, entries: Sequence[str]) -> None:
        header = writer.header(f"Written by `autoshim probe` for {backend} {backend.version}.", backend=backend.name)
        if not self.path.exists():
            files.write_text(self.path, header)
        editor.add(self.path, entries, header)
