"""The models, in float32, and what each is asked to do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

NEW_TOKENS = 32
PROMPT = "The history of the printing press begins long before Gutenberg, in workshops where"
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Forward(nn.Module):
    """A model with positional inputs and one output, which every engine can take."""

    def __init__(self, model: nn.Module, names: list[str], **settings: Any) -> None:
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.settings)[0]


class Workload(NamedTuple):
    model: Any
    inputs: tuple[Tensor, ...]
    generates: bool = False

    def run(self) -> Any:
        if not self.generates:
            return self.model(*self.inputs)
        ids, mask = self.inputs
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return self.model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths)


def _loaded(kind: str, name: str) -> Any:
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32).eval()


def _encoder(name: str, batch: int, length: int) -> Workload:
    """In a batch, the texts have from half the length to all of it, and the rest is padding."""
    mask = torch.arange(length) < torch.linspace(length, length / 2, batch)[:, None]
    inputs = torch.randint(1000, 20000, (batch, length)) * mask, mask.long()
    return Workload(Forward(_loaded("AutoModel", name), ["input_ids", "attention_mask"]).eval(), inputs)


def _classifier(name: str, batch: int) -> Workload:
    model = Forward(_loaded("AutoModelForImageClassification", name), ["pixel_values"]).eval()
    return Workload(model, (torch.randn(batch, 3, 224, 224),))


def _prefill(name: str, length: int) -> Workload:
    model = Forward(_loaded("AutoModelForCausalLM", name), ["input_ids"], use_cache=False).eval()
    return Workload(model, (torch.randint(1000, 20000, (1, length)),))


def _generation(kind: str, name: str, prompt: str) -> Workload:
    text = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    return Workload(_loaded(kind, name), (text["input_ids"], text["attention_mask"]), generates=True)


def layered(layers: int) -> Workload:
    """A small Llama with random weights, for the time that compiling takes."""
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=layers, **sizes)
    model = Forward(transformers.LlamaForCausalLM(config), ["input_ids"], use_cache=False).eval()
    return Workload(model, (torch.randint(4096, (1, 32)),))


FORWARD: dict[str, Callable[[], Workload]] = {
    "minilm-1x16": lambda: _encoder(MINILM, 1, 16),
    "minilm-16x128": lambda: _encoder(MINILM, 16, 128),
    "bert-base-1x32": lambda: _encoder("google-bert/bert-base-uncased", 1, 32),
    "vit-base": lambda: _classifier("google/vit-base-patch16-224", 1),
    "resnet-18": lambda: _classifier("microsoft/resnet-18", 1),
    "smollm2-prefill-128": lambda: _prefill(SMOLLM, 128),
}
GENERATION: dict[str, Callable[[], Workload]] = {
    "smollm2-generate": lambda: _generation("AutoModelForCausalLM", SMOLLM, PROMPT),
    "gpt2-generate": lambda: _generation("AutoModelForCausalLM", "openai-community/gpt2", PROMPT),
    "t5-small-generate": lambda: _generation(
        "AutoModelForSeq2SeqLM", "google-t5/t5-small", f"translate English to German: {PROMPT}"
    ),
}
UNSEEN: dict[str, Callable[[], Workload]] = {
    "distilbert-4x48": lambda: _encoder("distilbert/distilbert-base-uncased", 4, 48),
    "resnet-50": lambda: _classifier("microsoft/resnet-50", 1),
    "distilgpt2-prefill-64": lambda: _prefill("distilbert/distilgpt2", 64),
}
"""Models of the same families on which no rule was tuned. They run only when they are named."""


def workload(name: str) -> Workload:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return layered(int(name)) if name.isdigit() else (FORWARD | GENERATION | UNSEEN)[name]()
