"""torchvulkan."""

from autoshim.backends.base import Backend
from autoshim.ops.families import names


class Vulkan(Backend):
    folder = "vulkan"
    # These ops make up most of a training step, and the probe finds no dtype, rank or layout for which they raise.
    trusted = names("""
        amax fill mean mm mul relu sub sum threshold_backward mse_loss mse_loss_backward nll_loss_forward
        nll_loss_backward
    """)


BACKEND = Vulkan
