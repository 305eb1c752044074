"""SmolLM2 reads a prompt of 128 tokens. Needs `transformers`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A kernel that is four times as fast by itself may leave the model around it no faster at all. " * 8


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def get_inputs():
    return AutoTokenizer.from_pretrained(NAME)(PROMPT, truncation=True, max_length=128, return_tensors="pt")
