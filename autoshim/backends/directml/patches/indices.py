"""The index checks of `patches/indices`, under the name by which DirectML's policy asks for them."""

from __future__ import annotations

from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import copying
from autoshim.ops.call import Call
from autoshim.patches import indices
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    reason = "Avoids reading a whole buffer for one element."
    installation.take_over("_local_scalar_dense", lambda tensor: copying.download(tensor).item(), reason)
    installation.hook("nll_loss_nd", _with_a_batch_of_targets)
    indices.install(installation)


def _with_a_batch_of_targets(call: Call, composite: Kernel) -> Kernel:
    """PyTorch reads the first size of a 0-dim target, which crashes for the plugin's tensors."""
    scores, target = call.inputs[:2]
    if scores.dim() > 1 and not target.dim():
        raise ValueError(f"Expected input batch_size ({len(scores)}) to match target batch_size (0).")
    return composite
