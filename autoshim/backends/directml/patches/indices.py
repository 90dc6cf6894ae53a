"""The index checks of `patches/indices`, under the name by which DirectML's policy asks for them."""

from __future__ import annotations

from autoshim.backends.directml import copying
from autoshim.patches import indices
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    reason = "Avoids reading a whole buffer for one element."
    installation.take_over("_local_scalar_dense", lambda tensor: copying.download(tensor).item(), reason)
    indices.install(installation)
