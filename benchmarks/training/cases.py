"""The models that are trained, in float32, and their batches."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from benchmarks.whole_models.cases import MINILM, SMOLLM

Batch = dict[str, Any]


class Task(NamedTuple):
    model: Any
    draw: Callable[[], Batch]
    """It draws the keyword arguments of one call, labels included."""
    rate: float


def _padded(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Returns tokens and their mask. The texts have from half the length to all of it."""
    mask = torch.arange(length) < torch.linspace(length, length / 2, batch)[:, None]
    return torch.randint(1000, 20000, (batch, length)) * mask, mask.long()


def _with_adapters(name: str, batch: int, length: int, **settings: Any) -> Task:
    """A language model with peft's rank-8 adapters on every linear layer but the head."""
    peft = import_module("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False, **settings)

    def draw() -> Batch:
        ids, mask = _padded(batch, length)
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    return Task(peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")), draw, 1e-4)


def _text_classifier(name: str, batch: int, length: int, **settings: Any) -> Task:
    def draw() -> Batch:
        ids, mask = _padded(batch, length)
        return {"input_ids": ids, "attention_mask": mask, "labels": ids[:, 0] % 2}

    kind = transformers.AutoModelForSequenceClassification
    return Task(kind.from_pretrained(name, dtype=torch.float32, **settings), draw, 2e-5)


def _image_classifier(name: str, batch: int, side: int = 224) -> Task:
    model = transformers.AutoModelForImageClassification.from_pretrained(name, dtype=torch.float32)
    return Task(
        model, lambda: {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(10, (batch,))}, 1e-4
    )


CASES: dict[str, Callable[..., Task]] = {
    "smollm2-lora": lambda **settings: _with_adapters(SMOLLM, 2, 128, **settings),
    "minilm": lambda **settings: _text_classifier(MINILM, 16, 128, **settings),
    "resnet-18": lambda: _image_classifier("microsoft/resnet-18", 8),
}
UNSEEN: dict[str, Callable[..., Task]] = {
    "distilgpt2-lora": lambda: _with_adapters("distilbert/distilgpt2", 4, 64),
    "distilbert": lambda: _text_classifier("distilbert/distilbert-base-uncased", 8, 48),
    "resnet-50": lambda: _image_classifier("microsoft/resnet-50", 4, 160),
}
"""Models of the same families on which no rule was tuned. They run only when they are named."""


def task(name: str, **settings: Any) -> Task:
    """Loads a case in training mode. `settings` change a transformer's config, as `num_hidden_layers=2` does."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    found = (CASES | UNSEEN)[name](**settings)
    found.model.train()
    return found
