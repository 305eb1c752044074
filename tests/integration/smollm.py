"""A real small model behind llama.cpp's server."""

import contextlib
import json
import subprocess
import urllib.request
from pathlib import Path

from orchestrator.fleet.local_stack import free_port
from tests.support.servers import eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(folder, target):
    """To GGUF, since the model is published as safetensors."""
    import gguf
    from safetensors.torch import load_file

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
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves.
            tensor = tensor.view(-1, 2, half_head, width).transpose(1, 2).reshape(tensor.shape)
        stored = tensor.float()  # conda-forge's build has no F16C, so it converts halves in software.
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()


@contextlib.contextmanager
def llama_server(scratch, *options):
    """Yields its URL."""
    from huggingface_hub import hf_hub_download

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    *_, weights = (hf_hub_download(MODEL, name) for name in files)
    convert(Path(weights).parent, scratch / "model.gguf")
    port = free_port()
    command = [
        "llama-server",
        "--model",
        scratch / "model.gguf",
        "--port",
        str(port),
        "--jinja",
        "--seed",
        "1",
        *options,
    ]
    with (scratch / "server.log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:

        def is_ready():
            assert server.poll() is None, (scratch / "server.log").read_text()
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

        try:
            eventually(is_ready)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
