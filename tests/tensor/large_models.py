"""The tests of published models that are too long for CI: `make large-models`."""

import current_torch
from tensor import test_published


def test_a_llama_of_5_gb_in_float16_runs_on_8_gb(tmp_path):
    test_published.assert_loads_whole_and_generates(tmp_path, "float16", 8192, share_of_its_file=1.05)


def test_a_llama_of_7b_in_nf4_runs_on_8_gb(tmp_path):
    test_published.assert_loads_whole_and_generates(tmp_path, "nf4", 8192, share_of_its_file=0.32)


def test_a_pretrained_model_in_bfloat16_gives_the_cpus_text(tmp_path):
    names, options = ["chat_model:chat_in_bfloat16"], {"env": {"HF_HUB_OFFLINE": "0"}, "timeout": 3600}
    want = current_torch.on_the_cpu(tmp_path, names, **options)
    assert current_torch.faults(current_torch.on_the_device(tmp_path, names, **options), want) == {}
