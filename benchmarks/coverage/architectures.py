"""The cases from `transformers`: each architecture is built tiny from its config, with random weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.coverage.judging import Case, Use

WIDTH, HEADS, VOCABULARY, BATCH, TOKENS, PIXELS = 64, 4, 120, 2, 9, 32

_SMALL: dict[str, Any] = {
    name: value
    for names, value in {
        "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim pooler_hidden_size": WIDTH,
        "intermediate_size d_ff n_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim": 96,
        "moe_intermediate_size shared_expert_intermediate_size": 48,
        "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": 1,
        "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": HEADS,
        "num_key_value_heads num_experts_per_tok": 2,
        "head_dim d_kv": WIDTH // HEADS,
        "num_local_experts num_experts": 4,
        "vocab_size": VOCABULARY,
        "max_position_embeddings n_positions": 64,
        "pad_token_id bos_token_id eos_token_id decoder_start_token_id cls_token_id sep_token_id": 1,
        "image_size": PIXELS,
        "patch_size": 8,
    }.items()
    for name in names.split()
}
"""Each of these is set in any config that has it."""
_WAVES = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}
_OWN: dict[str, dict[str, Any]] = {
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "gpt_neo": {"attention_types": [[["local"], 1]], "window_size": 4},
    "gptj": {"rotary_dim": 8},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6},
    "mamba": {"state_size": 4, "intermediate_size": 2 * WIDTH},
    "resnet": {**_STAGES, "embedding_size": 16},
    "regnet": {**_STAGES, "embedding_size": 16, "groups_width": 8},
    "convnext": {**_STAGES, "num_stages": 2, "patch_size": 4},
    "swin": {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4, "patch_size": 4},
    "beit": {"use_relative_position_bias": True},
    "wav2vec2": _WAVES,
    "wavlm": _WAVES,
    "whisper": {"num_mel_bins": 16, "max_source_positions": 12, "max_target_positions": 32},
    "audio-spectrogram-transformer": {"num_mel_bins": 16, "max_length": 24, "frequency_stride": 4, "time_stride": 4},
}


def _text() -> dict[str, Tensor]:
    """The second text is padded."""
    mask = torch.ones(BATCH, TOKENS, dtype=torch.long)
    mask[1, -2:] = 0
    return {"input_ids": torch.randint(2, VOCABULARY, (BATCH, TOKENS)), "attention_mask": mask}


def _once(*args: Tensor, **inputs: Tensor) -> Use:
    return lambda forward: forward(*args, **inputs).to_tuple()


def _decoding() -> Use:
    """A prefill, and a step that reads its cache."""
    text, token = _text(), torch.randint(2, VOCABULARY, (BATCH, 1))
    ids, mask = text["input_ids"], text["attention_mask"].flip(1)

    def use(forward: Any) -> Any:
        first = forward(input_ids=ids, attention_mask=mask, use_cache=True)
        longer = nn.functional.pad(mask, (0, 1), value=1)
        return first.logits, forward(token, attention_mask=longer, past_key_values=first.past_key_values).logits

    return use


def _with_static_cache() -> Use:
    """A prefill and two steps. The cache is built by the call, so that eager and the back end each have their own."""
    import transformers

    ids, config = _text()["input_ids"], transformers.LlamaConfig(num_hidden_layers=1)

    def use(forward: Any) -> Any:
        cache = transformers.StaticCache(config=config, max_cache_len=16)
        logits = [forward(part.contiguous(), past_key_values=cache).logits for part in ids.split([TOKENS - 2, 1, 1], 1)]
        return logits, cache.layers[0].keys, cache.layers[0].values

    return use


def _translating(**inputs: Tensor) -> Use:
    return _once(**inputs, decoder_input_ids=torch.randint(2, VOCABULARY, (BATCH, 3)), use_cache=False)  # type: ignore[arg-type]


_FAMILIES: list[tuple[str, str, Callable[[], Use], str]] = [
    (
        "text encoders",
        "AutoModel",
        lambda: _once(**_text()),
        "bert roberta distilbert albert deberta-v2 mpnet modernbert roformer",
    ),
    (
        "decoders",
        "AutoModelForCausalLM",
        _decoding,
        "llama gpt2 qwen3 mistral gemma2 phi gpt_neox gptj opt bloom falcon",
    ),
    ("decoders", "AutoModelForCausalLM", _with_static_cache, "qwen2"),
    ("decoders", "AutoModelForCausalLM", lambda: _once(**_text(), use_cache=False), "mamba gpt_neo"),  # type: ignore[arg-type]
    ("encoder-decoders", "AutoModelForSeq2SeqLM", lambda: _translating(**_text()), "t5 bart marian m2m_100"),
    (
        "mixtures of experts",
        "AutoModelForCausalLM",
        lambda: _once(**_text(), use_cache=False),  # type: ignore[arg-type]
        "mixtral qwen2_moe olmoe",
    ),
    (
        "vision",
        "AutoModel",
        lambda: _once(torch.randn(BATCH, 3, PIXELS, PIXELS)),
        "vit resnet convnext swin dinov2 beit regnet clip_vision_model",
    ),
    ("audio", "AutoModel", lambda: _once(torch.randn(BATCH, 200)), "wav2vec2 wavlm"),
    ("audio", "AutoModel", lambda: _translating(input_features=torch.randn(BATCH, 16, 24)), "whisper"),
    ("audio", "AutoModel", lambda: _once(torch.randn(BATCH, 24, 16)), "audio-spectrogram-transformer"),
]
"""Each has a group, the class that builds its models, how they are called, and their `model_type`s."""


def architecture_cases() -> Iterator[Case]:
    for group, builder, use, names in _FAMILIES:
        for name in names.split():
            yield Case(group, name, functools.partial(_made, name, builder, use))


def _made(name: str, builder: str, use: Callable[[], Use]) -> tuple[nn.Module, Use]:
    import transformers

    transformers.logging.set_verbosity_error()
    usual = transformers.AutoConfig.for_model(name).to_dict()
    settings = {key: value for key, value in _SMALL.items() if key in usual} | _OWN.get(name, {})
    model = getattr(transformers, builder).from_config(transformers.AutoConfig.for_model(name, **settings)).eval()
    # Initial weights would hide faults: biases are 0, gains are 1, and attention is all but uniform.
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.1 if weight.dim() < 2 else weight[0].numel() ** -0.5)
    for key, buffer in model.named_buffers():
        if key.endswith(("running_mean", "running_var")):
            buffer += torch.rand_like(buffer)
    return model, use()
