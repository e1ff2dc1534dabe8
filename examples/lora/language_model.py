"""The pretrained model, its adapter and a site's text. Nothing here needs fedlane."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "distilbert/distilgpt2"
BLOCK = 64


def build_model():
    adapter = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=["c_attn"], fan_in_fan_out=True
    )
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapter)


def load_blocks(path):
    """The text in blocks of equal length, for training and held out. Its last tenth is held out."""
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
    blocks = [{"input_ids": block, "labels": block} for block in tokens.unfold(0, BLOCK, BLOCK)]
    split = len(blocks) * 9 // 10
    return blocks[:split], blocks[split:]
