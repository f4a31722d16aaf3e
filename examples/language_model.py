"""LoRA on distilgpt2, over sites that each have a text file. It needs the pretrained extra.

    fedloom simulate --task examples/language_model.py --dataset texts --fraction 1 --rounds 5

`texts` is a folder with a .txt file for each site. A real site names its own with --local-data.
The score is *perplexity*: among how many tokens the model wavers, on average. Lower is better.
"""

import math

import peft
import torch
import transformers
from torch.utils.data import DataLoader

NAME, TOKENS, BATCH = "distilbert/distilgpt2", 64, 4


def model():
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_safetensors=True)
    return peft.get_peft_model(base, lora).train()


def data(path):
    if path.is_dir():
        return {file.stem: data(file) for file in sorted(path.glob("*.txt"))}
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = torch.tensor(tokenizer(path.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    blocks = ids[: len(ids) // TOKENS * TOKENS].view(-1, TOKENS)
    rows = [{"input_ids": block, "labels": block} for block in blocks]
    return DataLoader(rows, BATCH, shuffle=True)


def optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=1e-3)


@torch.no_grad()
def evaluate(model, data):
    device = next(model.parameters()).device
    blocks = (row["input_ids"][None].to(device) for row in data.dataset)
    losses = [model(input_ids=block, labels=block).loss.item() for block in blocks]
    return {"loss": (loss := sum(losses) / len(losses)), "perplexity": math.exp(loss)}
