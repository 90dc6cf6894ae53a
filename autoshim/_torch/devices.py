"""The private parts of PyTorch through which it chooses a device, and shares work between devices and processes."""

from __future__ import annotations

import torch

from autoshim._torch.lookup import private

# Patch targets, as (owner, attribute name).
SCATTER = (private("torch.nn.parallel._functions:Scatter"), "apply")
SYNC_BATCH_NORM = (private("torch.nn.modules._functions:SyncBatchNorm"), "apply")
COALESCED_BROADCAST = (torch.distributed, "_broadcast_coalesced")
PARAMETER_CHECK = (torch.distributed, "_verify_params_across_processes")
#: `torch.manual_seed` and `torch.seed` call it after they have seeded every other device.
DEVICE_SEEDER = (torch.random, "_seed_custom_device")

#: Gradient checkpointing saves a device's random state only if its module has this attribute, and it is true.
INITIALIZED_FLAG = "_initialized"
#: The device type that `DataParallel` uses.
available_device_type = private("torch._utils:_get_available_device_type")

# Before torch 2.6, importing any optimizer checks that `torch.cuda`'s streams and events derive from these.
STREAM_BASE, EVENT_BASE = (
    (torch._streambase._StreamBase, torch._streambase._EventBase)  # type: ignore[attr-defined]
    if torch.__version__ < "2.6"
    else (object, object)
)
