"""Loads a full-size Llama by `device_map="auto"` and generates, in the software device's dry mode.

Run it under `autoshim run --as-cuda --backports`: published_models.py NAME FOLDER. It prints what it saw, as JSON.
"""

import contextlib
import json
import sys
from pathlib import Path

import softdml
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM


def llama(width, inner, layers, heads, key_heads, dtype):
    return LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        eos_token_id=None,
        dtype=dtype,
    )


MODELS = {
    "bfloat16": llama(2048, 5632, 22, 32, 4, torch.bfloat16),  # TinyLlama: 2.2 GB.
    "float16": llama(2560, 6912, 30, 20, 20, torch.float16),  # 5.1 GB.
    "nf4": llama(4096, 11008, 32, 32, 32, torch.float16),  # Llama 2 7B: 13.5 GB before it is quantized.
}


def write_checkpoint(config, folder):
    """A safetensors file of zeros, which is sparse and so takes no disk. Returns the bytes of its weights."""
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in LlamaForCausalLM(config).state_dict().items()}
    header, end, dtype = {}, 0, {torch.bfloat16: "BF16", torch.float16: "F16"}[config.dtype]
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape.numel()
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    config.save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return end


def generate(model, tokens_so_far, tokens):
    """The length of the text at each step. Dry mode garbles the flag by which `generate` stops, so this stops it."""
    lengths = []

    def count(ids, scores):
        lengths.append(ids.shape[1])
        if len(lengths) == tokens:
            raise StopIteration
        return scores

    with contextlib.suppress(StopIteration):
        while True:
            mask = torch.ones_like(tokens_so_far)
            tokens_so_far = model.generate(tokens_so_far, attention_mask=mask, logits_processor=[count], max_length=99)
    return lengths


def load_and_generate(name, folder):
    file_bytes, options = write_checkpoint(MODELS[name], folder), {}
    if name == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16
        )
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto", **options)
    held, before = torch.cuda.memory_allocated(), softdml.counters()
    lengths = generate(model, torch.ones(1, 16, dtype=torch.int64).to(model.device), tokens=3)
    return {
        "file": file_bytes,
        "held": held,
        "reserved": torch.cuda.memory_reserved(),
        "devices": sorted({weight.device.type for weight in model.parameters()}),
        "lengths": lengths,
        "to_host": softdml.counters()["device_to_host_bytes"] - before["device_to_host_bytes"],
    }


if __name__ == "__main__":
    print(json.dumps(load_and_generate(sys.argv[1], Path(sys.argv[2]))))
