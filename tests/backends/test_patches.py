"""The general patches that these backends' policies name: each mends a program that fails without it."""

import pytest
import torch
import zoo

import autoshim

PROGRAMS = [
    pytest.param("work_checkpoint_safetensors", marks=[pytest.mark.vulkan, pytest.mark.dlprim]),
    pytest.param("work_nn_transformer_encoder", marks=[pytest.mark.vulkan, pytest.mark.dlprim]),
    pytest.param("work_amp_autocast", marks=pytest.mark.dlprim),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_that_raises_bare_gives_the_cpus_answer(name, device):
    program = getattr(zoo, name)
    with autoshim.enable(report=False):
        assert zoo.mismatch(name, program(device), program(torch.device("cpu"))) is None
    with pytest.raises(Exception, match=device.type + "|Nested|PrivateUse1|is_available|Padding mask"):
        program(device)
