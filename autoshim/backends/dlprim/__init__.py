"""pytorch_dlprim, the OpenCL backend that programs import as `pytorch_ocl`."""

from __future__ import annotations

import functools

import torch

from autoshim.backends.base import Backend
from autoshim.backends.dlprim import corrections
from autoshim.dispatch import implementations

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

    @staticmethod
    def load_corrections() -> None:
        implementations.load(corrections)

    def adapters(self) -> list[str]:
        return [f"OpenCL device {index}" for index in range(device_count())]  # Their names are not exposed.


BACKEND = Dlprim
