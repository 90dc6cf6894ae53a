"""Python runs this as it starts, in each process under `autoshim run`. It enables the shim once torch is imported.

Until then it imports only light modules, so a script can still set torch's environment variables first. Any Python 3
may run this file, with or without autoshim installed. A Python that ignores PYTHONPATH loads it through `autoshim.pth`
or `_autoshim_bootstrap.py`.
"""

import atexit
import importlib.util
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every process.
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
BOOTSTRAP = os.path.join(_HERE, "_autoshim_bootstrap.py")
#: The file in a job's folder that has the tracebacks of its processes.
UNCAUGHT = "uncaught"


class _TorchWatcher:
    """An import finder that enables the shim when the import of torch finishes.

    If autoshim or a backend is importing torch, the finder waits for that outer import too, since neither works half
    imported.
    """

    def __init__(self) -> None:
        self._importing = []  # type: list[str]

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if not (name.startswith("autoshim.") or ("torch" in name and "." not in name)):
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        execute = getattr(spec and spec.loader, "exec_module", None)
        # Patch only a file loader, which belongs to one module. Other loaders are shared between modules.
        if spec is None or execute is None or not hasattr(spec.loader, "path"):
            return spec

        def exec_module(module: object) -> None:
            self._importing.append(name)
            try:
                execute(module)
            finally:
                self._importing.remove(name)
            self._enable_if_ready()

        spec.loader.exec_module = exec_module
        return spec

    def _enable_if_ready(self) -> None:
        unfinished = {name.partition(".")[0] for name in self._importing}
        if self not in sys.meta_path or "torch" not in sys.modules or unfinished & {"torch", "autoshim"}:
            return
        sys.meta_path.remove(self)
        try:
            _import_autoshim()
            from autoshim import api, session
            from autoshim.backends import descriptors, discovery

            if session.session.job.as_cuda:
                discovery.to_present_as_cuda(session.session.job.as_cuda)
        except Exception as error:  # This Python or its torch is too old, or it lacks a dependency or the backend.
            print(f"autoshim: {sys.executable} runs without the shim: {error}", file=sys.stderr)
            return
        if unfinished.isdisjoint(descriptors.MODULES):
            session.session.job.watch_for_abort()
            api.enable()
        else:
            sys.meta_path.insert(0, self)


def _import_autoshim() -> None:
    """If autoshim is not installed in this interpreter, import it from the command's own folder."""
    if "autoshim" not in sys.modules and importlib.util.find_spec("autoshim") is None:
        spec: Any = importlib.util.spec_from_file_location("autoshim", os.path.join(_PACKAGE, "__init__.py"))
        module = sys.modules["autoshim"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def needs_bootstrap(executable: str) -> bool:
    """Whether this is an embedded Python, which ignores PYTHONPATH."""
    folder, name = os.path.split(executable)
    if executable == sys.executable:
        folders = [folder, sys.base_prefix]  # A virtual environment starts the Python that it was made from.
    elif name.lower().startswith("python"):
        folders = [folder or os.path.dirname(sys.executable)]  # Windows searches the running executable's folder first.
    else:
        return False
    import glob

    return any(glob.glob(os.path.join(glob.escape(each), "*._pth")) for each in folders)


def with_bootstrap(application: "str | None", command: str) -> str:
    """Insert the bootstrap script into a Windows command line that runs a program with an embedded Python."""
    import re

    words = re.finditer(r'(?:"[^"]*"|[^\s"])+', command)
    first = next(words, None)
    if not first or BOOTSTRAP in command or not needs_bootstrap(application or first[0].strip('"')):
        return command
    for word in words:
        before, rest = command[: word.start()], command[word.start() :]
        option = re.match(r"(?s)-(?=.)([bBdEiIOPqsSuv]*)(.?)(.*)", word[0].replace('"', ""))
        switches, letter, value = option.groups() if option else ("", "", "")
        if not option or letter in ("c", "m"):  # Switches may be joined to these, as in `-um`.
            return f'{before}{switches and f"-{switches} "}"{BOOTSTRAP}" {rest.replace(switches, "", 1)}'
        if letter not in ("", "W", "X"):  # Such as `--version`, which starts no program.
            break
        if letter and not value:
            next(words, None)
    return command


def _load_backports_on_demand() -> None:
    """Import torch when its version is first queried, which installs the backports.

    transformers queries the version before it imports torch.
    """
    import importlib.metadata

    original = importlib.metadata.distribution

    def distribution(distribution_name: str) -> "Any":
        found = original(distribution_name)
        if distribution_name.lower() != "torch" or "torch" in sys.modules or not found.version.startswith("2.4."):
            return found
        importlib.import_module("torch")
        return importlib.metadata.distribution(distribution_name)

    importlib.metadata.distribution = distribution


def _note_uncaught_exception(job: str) -> None:
    """Save this process's uncaught exception in the job's folder, so that the command can suggest a missing flag."""
    # After Ctrl-C, the imports below would make Python exit with status 1 and not by the signal.
    if not hasattr(sys, "last_value") or isinstance(sys.last_value, KeyboardInterrupt):
        return
    import json
    import traceback

    folder = json.loads(job or "{}").get("folder", "")
    if os.path.isdir(folder):
        error: Any = sys.last_value
        with open(os.path.join(folder, UNCAUGHT), "a", encoding="utf-8", errors="replace") as file:
            traceback.print_exception(type(error), error, error.__traceback__, file=file)


def start() -> None:
    """Arrange for the shim to start once torch is imported. Later calls do nothing."""
    if any(type(finder).__name__ == _TorchWatcher.__name__ for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _TorchWatcher())
    job = os.environ.get("AUTOSHIM_JOB", "")
    # Search the text of the job, since importing `json` would slow the start of every process.
    if '"backports": true' in job and sys.version_info >= (3, 10):
        _load_backports_on_demand()
    atexit.register(_note_uncaught_exception, job)
    if sys.platform == "win32":
        import _winapi

        # Both `subprocess` and `multiprocessing` start processes through this function.
        create: Any = _winapi.CreateProcess

        def create_process(application: "Any", command: "Any", *others: "Any") -> "Any":
            return create(application, command and with_bootstrap(application, command), *others)

        vars(_winapi)["CreateProcess"] = create_process


def _run_shadowed_sitecustomize() -> None:
    """Leave `sys.path` as the user had it, and run the `sitecustomize` that this one hides."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    start()
    _run_shadowed_sitecustomize()
