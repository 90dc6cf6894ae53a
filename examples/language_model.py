"""A pretrained language model, greedy, under `inference_mode`. The script knows nothing of autoshim:

    autoshim run examples/language_model.py

Run with plain `python`, it raises "Cannot set version_counter for inference tensor". It needs transformers, and
downloads the model from Hugging Face.
"""

import torch
import torch_directml
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME)
prompt = tokenizer("The capital of France is", return_tensors="pt")


def generate(device):
    model.to(device)
    inputs = {name: tensor.to(device) for name, tensor in prompt.items()}
    with torch.inference_mode():
        return model.generate(**inputs, max_new_tokens=8, do_sample=False)[0].tolist()


on_the_cpu, on_the_device = generate("cpu"), generate(torch_directml.device())
print(ascii(tokenizer.decode(on_the_device)))
assert on_the_device == on_the_cpu
print("The same as on the CPU.")
