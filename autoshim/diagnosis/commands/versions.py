"""Finding version conflicts among installed packages, without importing them, and the command that fixes them."""

from __future__ import annotations

import contextlib
import importlib.metadata
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from autoshim import backports
from autoshim.backports import libraries
from autoshim.launch.process import quoted

DIRECTML = "torch-directml"
#: torch-directml's last release, and the versions that it was built against.
PINS = {DIRECTML: "0.2.5.dev240914", "torch": "2.4.1", "torchvision": "0.19.1"}
_LAST_PYTHON = (3, 12)
_PLATFORMS = ("win-amd64", "linux-x86_64")


class Package(NamedTuple):
    version: Version
    requires: list[str]


class Problem(NamedTuple):
    text: str
    requirement: str  #: What to have pip install.


def installed() -> dict[str, Package]:
    """By name, the packages that an import would find. One with damaged metadata is left out."""
    found: dict[str, Package] = {}
    for each in importlib.metadata.distributions():
        with contextlib.suppress(InvalidVersion, KeyError, OSError, TypeError, UnicodeError):
            package = Package(Version(each.version), each.requires or [])
            found.setdefault(canonicalize_name(each.name or ""), package)
    return found


def problems(packages: Mapping[str, Package]) -> list[Problem]:
    """The packages that conflict with torch-directml or, if it is absent, with the installed torch."""
    pins = _pins(packages)
    found = []
    for name, wanted in pins.items():
        if name not in packages or packages[name].version.public != wanted:
            has = f"is {packages[name].version}" if name in packages else "is missing"
            found.append(
                Problem(f"{name} {has}, and {'autoshim' if name == DIRECTML else DIRECTML} needs {wanted}.", "")
            )
    if "torch" not in pins:
        return found
    torch = pins["torch"]
    for name in sorted(packages.keys() - pins.keys()):
        version, need = packages[name].version, next(_unmet(packages[name], torch), None)
        releases, failure, fixed = libraries.BROKEN.get(name, ((), "", ""))
        if name == "torchaudio" and DIRECTML in pins and version.public != torch:
            found.append(Problem(f"{name} {version} is built for another torch than {torch}.", f"{name}=={torch}"))
        elif backports.apply_to(torch) and version in releases:
            found.append(Problem(f"{name} {version} {failure} on torch {torch}.", f"{name}=={fixed}"))
        elif need is not None and not (backports.apply_to(torch) and _is_lower_bound(need)):
            # No version is named, so pip picks the newest release that accepts the pinned torch.
            requirement = f"{name}[torch]" if _is_extra(need) else name
            found.append(Problem(f"{name} {version} needs torch{need.specifier}.", requirement))
    return found


def can_have_backports(packages: Mapping[str, Package]) -> bool:
    return "torch" in packages and backports.apply_to(packages["torch"].version.public)


def needing_backports(packages: Mapping[str, Package]) -> list[str]:
    """The libraries that ask for a later torch than 2.4, or are known to fail without one."""

    def needs(name: str, package: Package) -> bool:
        is_known = name in libraries.NEED_BACKPORTS and libraries.NEED_BACKPORTS[name].contains(package.version, True)
        return is_known or any(map(_is_lower_bound, _unmet(package, packages["torch"].version.public)))

    return [name for name in sorted(packages) if needs(name, packages[name])]


def about_backports(packages: Mapping[str, Package]) -> list[str]:
    """Which libraries need the flag, and which of those are newer than the tested ones."""
    names, tested = needing_backports(packages), libraries.tested()
    if not names:
        return [
            "no installed library is known to need `autoshim run --backports`. To get current ones, which do:",
            _uv_install("--overrides", str(libraries.OVERRIDES), "LIBRARY"),
        ]
    lines = ["run programs with `autoshim run --backports`, since these expect a later torch:"]
    for name in names:
        version = packages[name].version
        if name not in tested:
            lines.append(f"{name} {version} (not tested)")
        elif version > Version(tested[name]):
            lines.append(f"{name} {version} (newer than the tested {tested[name]})")
        else:
            lines.append(f"{name} {version}")
    return lines


def _pins(packages: Mapping[str, Package]) -> dict[str, str]:
    if DIRECTML in packages:
        return PINS
    return {"torch": packages["torch"].version.public} if "torch" in packages else {}


def _unmet(package: Package, torch: str) -> Iterator[Requirement]:
    """Yield the package's requirements on torch that this version fails.

    Those in the extra `[torch]` count too, since Hugging Face's libraries declare torch only there.
    """
    for text in package.requires:
        with contextlib.suppress(InvalidRequirement):
            need = Requirement(text)
            applies = need.name.lower() == "torch" and (need.marker is None or need.marker.evaluate({"extra": "torch"}))
            if applies and not need.specifier.contains(torch, prereleases=True):
                yield need


def _is_lower_bound(need: Requirement) -> bool:
    """Whether a requirement is a minimum version.

    An exact pin means that the package is compiled against that torch.
    """
    operators = {each.operator for each in need.specifier}
    return not operators & {"==", "===", "~="} and any(
        need.specifier.contains(f"2.{minor}.1") for minor in range(5, 99)
    )


def _is_extra(need: Requirement) -> bool:
    return need.marker is not None and not need.marker.evaluate({"extra": ""})


def mend(found: list[Problem], packages: Mapping[str, Package]) -> str:
    """One command for all the problems. It repeats the pins, or pip would replace torch to suit a library."""
    pins = [f"{name}=={version}" for name, version in _pins(packages).items()]
    return pip_install(*pins, *(problem.requirement for problem in found if problem.requirement))


def get_directml() -> list[str]:
    """How to install the plugin, or why this Python cannot have it."""
    platform = sysconfig.get_platform()
    if platform not in _PLATFORMS:
        return [f"{DIRECTML} is built for 64-bit x86 Python on Windows and WSL, and this one is {platform}."]
    if sys.version_info[:2] > _LAST_PYTHON:
        last = ".".join(map(str, _LAST_PYTHON))
        python = f"py -{last}" if sys.platform == "win32" else f"python{last}"
        return [
            f"{DIRECTML} has no build for a later Python than {last}. Install that, and start a new environment:",
            f"{python} -m venv .venv",
        ]
    return [pip_install(f"{DIRECTML}=={PINS[DIRECTML]}")]


def pip_install(*arguments: str) -> str:
    """A pip command for this interpreter. A bare `pip` often belongs to another, especially with a portable bundle."""
    # Avoid `find_spec("pip")`: setuptools would conclude that pip is running, and then fail to import.
    if shutil.which("uv") and "pip" not in installed():
        return _uv_install(*arguments)
    return quoted([sys.executable, "-m", "pip", "install", *arguments])


def _uv_install(*arguments: str) -> str:
    return quoted(["uv", "pip", "install", "--python", sys.executable, *arguments])
