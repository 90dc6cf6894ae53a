"""What PyInstaller cannot see in autoshim's imports: data files, modules loaded by name, and the installed backend."""

import contextlib
import importlib.metadata
import importlib.util

from PyInstaller.utils import hooks  # type: ignore

from autoshim.backends.descriptors import MODULES
from autoshim.files import PACKAGE, SHIPPED_POLICIES

_paths = [path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py")]
hiddenimports = [
    ".".join(path.parts).removesuffix(".__init__") for path in _paths if not {"freezing", "startup"} & {*path.parts}
]
datas = [*hooks.collect_data_files("autoshim"), (str(SHIPPED_POLICIES / "*.toml"), "autoshim/policies")]
binaries = []

# Bundle each installed backend, since `as_cuda` imports it by name and rules read its version.
for _backend in filter(importlib.util.find_spec, MODULES):
    hiddenimports.append(_backend)
    binaries += hooks.collect_dynamic_libs(_backend)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # A backend built by hand has no metadata.
        datas += hooks.copy_metadata(_backend)
