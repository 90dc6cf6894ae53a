"""Programs in the form of those in current_libraries.py, which download and use a pretrained chat model."""

import tempfile

import torch
from current_libraries import _device, _fill, _flat, _losses, _training

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]


def _answer(on_cuda, dtype=torch.float32, **options):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, device_map=_device(on_cuda), **options)
    # In training mode, or a CPU with AVX-512 repacks NF4 weights and computes in bfloat16. The model has no dropout.
    model.train()
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, max_new_tokens=7, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    text = tokenizer.decode(tokens)
    assert "Paris" in text, text
    print(text)
    return model, tokens


def cuda_chat(on_cuda: bool):
    model, tokens = _answer(on_cuda)
    return model.device, (tokens,)


def chat_in_bfloat16(on_cuda: bool):
    """The dtype that it is published in."""
    model, tokens = _answer(on_cuda, dtype="auto")
    assert model.dtype == torch.bfloat16
    return model.device, (tokens,)


def cuda_chat_in_nf4(on_cuda: bool):
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    model, tokens = _answer(on_cuda, quantization_config=config)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    return model.device, (tokens,)


def cuda_lora_resume(on_cuda: bool):
    """Two steps of LoRA, and the second again from the first one's checkpoint."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    rows = AutoTokenizer.from_pretrained(MODEL)(["The sky is green.", "The sea is pink."])["input_ids"]

    def trainer(folder):
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), LoraConfig(r=2))
        for name, module in model.named_modules():
            if name.endswith("lora_A"):
                _fill(module, 0.05)
        options = _training(folder, on_cuda, save_steps=1, per_device_train_batch_size=1, learning_rate=1e-3)
        return Trainer(model, TrainingArguments(**options), train_dataset=[dict(input_ids=r, labels=r) for r in rows])

    with tempfile.TemporaryDirectory() as folder:
        first = trainer(folder)
        first.train()
        losses, weights = _losses(first), _flat(first.model)
        del first
        second = trainer(folder)
        second.train(resume_from_checkpoint=f"{folder}/checkpoint-1")
    torch.testing.assert_close(_flat(second.model), weights)
    return second.model.device, (losses, weights)
