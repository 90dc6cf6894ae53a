"""The one list of backends, with their names, policies and patches.

The command line reads it before a program starts, so it imports neither torch nor any backend's code.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Descriptor:
    """An out-of-tree backend."""

    #: The name of the backend's folder in this package and of its file in `policies/`, also used in
    #: `implements(backend=name)`.
    name: str
    module: str  #: The module that a program imports to load the backend.
    device_type: str
    aliases: tuple[str, ...] = ()
    #: The module of each of its own patches, by the name that policies use. A released name never changes.
    patches: Mapping[str, str] = field(default_factory=dict)


DESCRIPTORS = (
    Descriptor(
        "directml",
        module="torch_directml",
        device_type="privateuseone",
        aliases=("dml",),
        patches={
            "directml.indices": "autoshim.backends.directml.patches.indices",
            "directml.inference": "autoshim.backends.directml.patches.inference",
            "directml.offsets": "autoshim.backends.directml.patches.offsets",
            "directml.out_arguments": "autoshim.backends.directml.patches.out_arguments",
            "directml.shortcuts": "autoshim.backends.directml.patches.shortcuts",
            "directml.storage": "autoshim.backends.directml.patches.storage",
            "directml.views": "autoshim.backends.directml.patches.views",
            "directml.writes": "autoshim.backends.directml.patches.writes",
        },
    ),
    Descriptor(
        "dlprim",
        module="pytorch_ocl",
        device_type="ocl",
        aliases=("pytorch_dlprim",),
        patches={
            "dlprim.autograd": "autoshim.backends.dlprim.patches.autograd",
            "dlprim.batch_norm": "autoshim.backends.dlprim.patches.batch_norm",
            "dlprim.device_module": "autoshim.backends.dlprim.patches.device_module",
            "dlprim.kernels": "autoshim.backends.dlprim.patches.kernels",
            "dlprim.memory": "autoshim.backends.dlprim.patches.memory",
        },
    ),
    Descriptor("vulkan", module="torchvulkan", device_type="vulkan"),
)

#: The descriptors, by the module that loads each backend.
MODULES = {each.module: each for each in DESCRIPTORS}

#: Each backend's module, by any name that a user may give it in a policy, in `--device` and in `--as-cuda`.
ALIASES = {name: one.module for one in DESCRIPTORS for name in (one.module, one.name, one.device_type, *one.aliases)}

#: PyTorch's own devices, which are served only on request, with their dispatch keys.
OPT_IN = {"cuda": "CUDA", "mps": "MPS", "xpu": "XPU"}

#: The module of every patch, by its name in a policy. The first ones suit any backend.
PATCHES = {
    "autocast": "autoshim.patches.autocast",
    "channels_last": "autoshim.patches.channels_last",
    "compile": "autoshim.compiler",
    "device_module": "autoshim.patches.device_module",
    "distributed": "autoshim.patches.distributed",
    "indices": "autoshim.patches.indices",
    "library_ops": "autoshim.patches.library_ops",
    "loading": "autoshim.patches.loading",
    "module_to": "autoshim.patches.module_to",
    "pinned_memory": "autoshim.patches.pinned_memory",
    "printing": "autoshim.patches.printing",
    "queues": "autoshim.patches.queues",
    "recurrent_cells": "autoshim.patches.recurrent_cells",
    "replay": "autoshim.recording",
    "safetensors": "autoshim.patches.safetensors",
    "saving": "autoshim.patches.saving",
    "torchscript": "autoshim.patches.torchscript",
    "transformer_fast_path": "autoshim.patches.transformer_fast_path",
    **{name: module for each in DESCRIPTORS for name, module in each.patches.items()},
}
