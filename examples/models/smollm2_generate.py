"""SmolLM2 answers a question with 32 greedy tokens. Needs `transformers`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Why does fusing two operators into one kernel save time?"}]


def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def get_inputs():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt")


def run(model, **inputs):
    return model.generate(**inputs, min_new_tokens=32, max_new_tokens=32, do_sample=False)
