"""SmolLM2 under llama.cpp."""

import json
import shutil
import subprocess
from importlib import import_module
from pathlib import Path

import torch


def convert(model: str, target: Path, dtype: torch.dtype) -> None:
    """Writes a Llama as GGUF, with its matrices in `dtype`."""
    gguf, download = import_module("gguf"), import_module("huggingface_hub").hf_hub_download
    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    folder = [Path(download(model, name)) for name in files][-1].parent
    config, tokenizer = (json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer"))
    writer = gguf.GGUFWriter(target, "llama")
    fields = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "rope_freq_base": "rope_theta",
        "layer_norm_rms_eps": "rms_norm_eps",
    }
    for theirs, ours in fields.items():
        getattr(writer, f"add_{theirs}")(config[ours])
    tokens = [token for token, _ in sorted(tokenizer["model"]["vocab"].items(), key=lambda pair: pair[1])]
    controls = {added["id"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if k in controls else gguf.TokenType.NORMAL for k in range(len(tokens))]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names, width = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), config["hidden_size"]
    half_head = width // config["num_attention_heads"] // 2
    for name, tensor in import_module("safetensors.torch").load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves.
            tensor = tensor.view(-1, 2, half_head, width).transpose(1, 2).reshape(tensor.shape)
        stored, raw = tensor.to(dtype if tensor.dim() > 1 else torch.float32), None
        if stored.dtype == torch.bfloat16:  # NumPy has no such type.
            stored, raw = stored.view(torch.uint8), gguf.GGMLQuantizationType.BF16
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy(), raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ms_per_token(model: str, tokens: int, folder: Path) -> dict[str, float]:
    """Returns what llama-bench measures for each 16-bit type, or nothing if it is not on PATH."""
    times = {}
    for name in ("float16", "bfloat16") if shutil.which("llama-bench") else ():
        if not (file := folder / f"{name}.gguf").exists():
            convert(model, partial := file.with_suffix(".partial"), getattr(torch, name))
            partial.rename(file)
        sizes = ["-p", "0", "-n", str(tokens), "-r", "3", "-t", str(torch.get_num_threads())]
        done = subprocess.run(["llama-bench", "-m", file, *sizes, "-o", "json"], capture_output=True, check=True)
        times[name] = 1000 / json.loads(done.stdout)[0]["avg_ts"]
    return times
