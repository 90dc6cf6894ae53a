"""pytorch_dlprim, the OpenCL backend that programs import as `pytorch_ocl`."""

from __future__ import annotations

import functools

import torch

from autoshim.backend import Backend

DEVICE_TYPE = "ocl"


@functools.cache
def device_count() -> int:
    """The backend tells only by refusing an index."""
    count = 0
    while True:
        try:
            getattr(torch, DEVICE_TYPE).synchronize(count)
        except RuntimeError:
            return count
        count += 1


class Dlprim(Backend):
    folder = "dlprim"

    def adapters(self) -> list[str]:
        return [f"OpenCL device {index}" for index in range(device_count())]  # Their names are not exposed.


BACKEND = Dlprim
