"""Comparisons with a current torch that are too long for CI: `make backports-sweep` and `make backports-chat`."""

import chat_model
import current_torch

TWO_HOURS = 7200


def test_every_small_language_model(tmp_path):
    names = [f"language_models:{kind}" for kind in current_torch.run("-m", "language_models").split()]
    want = current_torch.on_the_cpu(tmp_path, names, timeout=TWO_HOURS)
    small = [name for name in names if "error" not in want[name]]
    faults = current_torch.faults(current_torch.on_the_device(tmp_path, small, timeout=TWO_HOURS), want)
    for name, text in faults.items():
        print(f"{name}: {text.splitlines()[-1]}")
    print(f"Of {len(names)} models, {len(small)} shrink and run on the CPU, and {len(small) - len(faults)} match.")
    assert len(small) > len(names) / 2 and not faults


def test_a_pretrained_chat_model(tmp_path):
    names = [f"chat_model:{name}" for name in vars(chat_model) if name.startswith("cuda_")]
    options = {"env": {"HF_HUB_OFFLINE": "0"}, "timeout": TWO_HOURS}
    want = current_torch.on_the_cpu(tmp_path, names, **options)
    assert current_torch.faults(current_torch.on_the_device(tmp_path, names, **options), want) == {}
