"""The columns of the score: each puts every op's samples to one kind of test."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from autoshim.diagnosis.comparison.compare import Tolerance, tolerance_for
from autoshim.diagnosis.probe import variations
from autoshim.diagnosis.probe.case import Form, Layout


@dataclass(frozen=True)
class Column:
    dtype: torch.dtype = torch.float32
    form: Form = "forward"
    layout: Layout = "plain"
    variation: variations.Variation | None = None

    @property
    def tolerance(self) -> Tolerance | None:
        """The column's tolerance, or None if it mixes dtypes and so each sample has its own."""
        if self.variation is variations.mixed_dtypes:
            return None
        return Tolerance(2e-3, 1e-3) if self.form == "backward" else tolerance_for(self.dtype)


# The conformance measure.
MEASURE = {
    "float32": Column(),
    "backward": Column(form="backward"),
    "strided": Column(layout="strided"),
    "in-place": Column(form="in-place"),
    "int64": Column(torch.int64),
    "bool": Column(torch.bool),
    "float16": Column(torch.float16),
    "float64": Column(torch.float64),
    "bfloat16": Column(torch.bfloat16),
    "complex64": Column(torch.complex64),
}

COLUMNS = {
    **MEASURE,
    "out": Column(form="out"),
    "out-empty": Column(form="out-empty"),
    "arguments": Column(form="arguments"),
    "int32": Column(torch.int32),
    "int16": Column(torch.int16),
    "int8": Column(torch.int8),
    "uint8": Column(torch.uint8),
    "complex128": Column(torch.complex128),
    "mixed": Column(variation=variations.mixed_dtypes),
    "cpu-scalar": Column(variation=variations.host_scalars),
    "offset": Column(layout="offset"),
    "transposed": Column(layout="transposed"),
    "expanded": Column(layout="expanded"),
    "backward-transposed": Column(form="backward", layout="transposed"),
    "backward-expanded": Column(form="backward", layout="expanded"),
    "negative-dim": Column(variation=variations.negative_dims),
    "0-dim": Column(variation=variations.zero_dim),
    "empty": Column(variation=variations.empty),
    "high-rank": Column(variation=variations.high_rank),
}
