"""More programs in the form of `cuda_scripts.py`, in which a library finds the GPU by itself."""

import tempfile

import torch
import torch.nn.functional as F
from cuda_scripts import _bert, _blobs, _mlp
from torch.utils.data import DataLoader, TensorDataset

LOOSE = {"cuda_accelerate_float16": 2e-2, "cuda_trainer_bfloat16": 2e-2}


def cuda_device_map(gpu: bool):
    """`from_pretrained(device_map="auto")`, then greedy generation."""
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a mapped file.
        LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.3)).save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    prompt = torch.tensor([[1, 5, 9]]).to(model.device)
    tokens = model.generate(prompt, max_new_tokens=4, do_sample=False, pad_token_id=0)
    return tokens.device, (tokens, model(tokens).logits.detach())


def cuda_diffusers(gpu: bool):
    """A pipeline that is moved with `.to("cuda")`."""
    from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

    torch.manual_seed(0)
    blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], block_out_channels=[8])
    unet = UNet2DModel(8, layers_per_block=1, norm_num_groups=4, **blocks)
    pipeline = DDIMPipeline(unet, DDIMScheduler()).to("cuda" if gpu else "cpu")
    pipeline.set_progress_bar_config(disable=True)
    images = pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images
    return pipeline.device, (torch.from_numpy(images),)


def cuda_accelerate_float16(gpu: bool):
    """Accelerate's own loop, with mixed precision on a GPU, and a checkpoint of all its state."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)  # The Trainer of an earlier program has set it.
    torch.manual_seed(0)
    accelerator, model = Accelerator(mixed_precision="fp16" if gpu else "no"), _mlp()
    loader = DataLoader(TensorDataset(*_blobs(16, 8)), batch_size=8)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5), loader)
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(model(x), y))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        accelerator.save_state(folder)
        accelerator.load_state(folder)
    AcceleratorState._reset_state(True)
    return x.device, (model[0].weight.detach(),)


def cuda_trainer_bfloat16(gpu: bool):
    """The Trainer with `bf16=True`, while a program that asks before it chooses is still led to float16."""
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments
    from transformers.utils import is_torch_bf16_gpu_available

    AcceleratorState._reset_state(True)
    torch.manual_seed(0)
    model = _bert(32)
    rows = [{"input_ids": torch.randint(32, (8,)), "labels": i % 2} for i in range(8)]
    with tempfile.TemporaryDirectory() as folder:
        options = dict(max_steps=2, per_device_train_batch_size=4, save_strategy="no", report_to=[], disable_tqdm=True)
        loss = Trainer(model, TrainingArguments(folder, bf16=gpu, **options), train_dataset=rows).train().training_loss
    AcceleratorState._reset_state(True)
    assert not torch.cuda.is_available() or not (torch.cuda.is_bf16_supported() or is_torch_bf16_gpu_available())
    return model.device, (torch.tensor(loss),)
