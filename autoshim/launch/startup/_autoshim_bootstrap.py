"""`python _autoshim_bootstrap.py ARGUMENTS` starts the shim, and then acts as `python ARGUMENTS`.

It is for an embedded Python (one with a `._pth` file), which would not find our `sitecustomize`: such a Python ignores
PYTHONPATH, and may not import `site` at all.
"""

import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types

TYPE_CHECKING = False  # Importing `typing` would slow the start of every process.
if TYPE_CHECKING:
    from typing import Any


def _start_shim() -> None:
    spec: Any = importlib.util.spec_from_file_location("startup", os.path.join(_HERE, "sitecustomize.py"))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.start()


def _put_first(folder: str) -> None:
    """Replace this file's folder at the front of `sys.path` with `folder`. An isolated Python has no such entry."""
    if os.path.realpath(sys.path[0]) == os.path.realpath(_HERE):
        sys.path[0] = folder


def _program(main: types.ModuleType) -> "tuple[Any, ...]":
    """Set `sys.argv` and `sys.path` as Python would. Returns the function that runs the program, and its arguments."""
    run_module = vars(runpy)["_run_module_as_main"]  # What `python -m` calls. It keeps `__main__` alive.
    first = sys.argv[0]
    if first[:2] in ("-c", "-m"):
        value = first[2:] or sys.argv.pop(1)
        sys.argv[0] = first[:2]
        _put_first("" if first[:2] == "-c" else os.getcwd())
        return (exec, value, vars(main)) if first[:2] == "-c" else (run_module, value)
    if first == "-":
        _put_first("")
        main.__file__, source = "<stdin>", sys.stdin.buffer.read()
    elif not os.path.isfile(path := os.path.abspath(first)) or path.endswith((".zip", ".pyz")):
        _put_first(path)
        sys.path[:1] = dict.fromkeys([path, sys.path[0]])
        return run_module, "__main__", False
    else:
        _put_first(os.path.dirname(os.path.realpath(path)))
        main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
        with open(path, "rb") as file:
            source = file.read()
    vars(main)["__cached__"] = None
    return exec, compile(source, main.__file__, "exec", dont_inherit=True), vars(main)


_HERE = os.path.dirname(os.path.abspath(__file__))

if __name__ == "__main__":
    _start_shim()
    del sys.argv[0]
    _bootstrap = sys.modules["__main__"]  # Keep this module's globals alive once it is replaced.
    sys.modules["__main__"] = types.ModuleType("__main__")
    vars(sys.modules["__main__"]).update(__builtins__=builtins, __annotations__={})
    try:
        _run, *_arguments = _program(sys.modules["__main__"])
        _run(*_arguments)
    except BaseException as error:
        while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
            error.__traceback__ = error.__traceback__.tb_next  # Hide this file's frames.
        raise
