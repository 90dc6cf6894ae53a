"""Copying a collective's tensors to the CPU and back, and recording the cost in the report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim.dispatch.reroute import Reroute
from autoshim.errors import StrictError
from autoshim.reporting import sites
from autoshim.reporting.ledger import Item
from autoshim.routing.router import Router

_REASON = "Processes exchange tensors through gloo, which works in the host's memory."


class Trip:
    """One collective's copies to the CPU and back.

    A collective may be asynchronous, so only the time inside `timed` is counted.
    """

    def __init__(self, router: Router, name: str) -> None:
        if router.strict:
            raise StrictError(f"c10d::{name} would run on the CPU, which strict forbids. {_REASON}")
        self._ledger = router.ledger
        self._item = Item(f"c10d::{name}", "cpu", _REASON, "", "")
        self._site = sites.current()
        self._reroute = Reroute(router.backend, strict=False)
        self._seconds = 0.0

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        start = time.perf_counter()
        with torch.no_grad():
            yield
        self._seconds += time.perf_counter() - start

    def download(self, tensor: Tensor) -> Tensor:
        if type(tensor.data) is not Tensor:  # A stand-in records its own copies.
            return tensor.detach().to("cpu", copy=True)
        with dispatch.no_torch_function():
            return self._reroute.to_host(tensor.detach()).contiguous()

    def write(self, destination: Tensor, source: Tensor) -> None:
        """Write a result to the device. Like a real collective, this does not bump the version counter."""
        self._reroute.bytes_to_device += source.nbytes
        destination.data.copy_(source)

    def upload(self, tensor: Tensor, device: torch.device) -> Tensor:
        self._reroute.bytes_to_device += tensor.nbytes if tensor.layout == torch.strided else 0
        return tensor.to(device)

    def end(self) -> None:
        reroute, waited = self._reroute, self._reroute.waited or 0.0
        cost = 1, self._seconds - waited, waited, reroute.bytes_to_host, reroute.bytes_to_device
        self._ledger.record(self._item, self._site, cost)


def blank_on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
