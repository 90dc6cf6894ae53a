"""`run_cuda_programs.py FILE NAME...` runs programs on CUDA if there is any, and saves what each gave and did.

A name is that of a function in cuda_scripts or cuda_libraries, or else `module:function`.
"""

import os
import pkgutil
import sys
import traceback

import cuda_libraries
import cuda_scripts
import torch

PROGRAMS = vars(cuda_scripts) | vars(cuda_libraries)


def dispatches():
    """The count of the software DirectML device."""
    if "torch_directml" not in sys.modules:
        return 0
    import softdml

    return softdml.counters()["dispatches"]


if __name__ == "__main__":
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    outcomes = {}
    for name in sys.argv[2:]:
        before = dispatches()
        try:
            program = PROGRAMS.get(name) or pkgutil.resolve_name(name)
            device, results = program(torch.cuda.is_available())
            outcomes[name] = {"device": device.type, "results": results, "dispatches": dispatches() - before}
        except Exception:
            outcomes[name] = {"error": traceback.format_exc()}
    torch.save(outcomes, sys.argv[1])
