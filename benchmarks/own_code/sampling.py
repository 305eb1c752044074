"""Picks a language model's next token."""

import torch
from torch import Tensor


def sample_top_p(logits: Tensor, top_p: float = 0.9, temperature: float = 0.8) -> Tensor:
    """Samples from the likeliest tokens whose probabilities together reach `top_p`."""
    probs = torch.softmax(logits / temperature, dim=-1)
    ranked, order = torch.sort(probs, dim=-1, descending=True)
    before = ranked.cumsum(dim=-1) - ranked
    ranked = ranked.masked_fill(before > top_p, 0.0)
    ranked = ranked / ranked.sum(dim=-1, keepdim=True)
    return order.gather(-1, torch.multinomial(ranked, num_samples=1))
