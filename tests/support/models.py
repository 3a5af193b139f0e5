"""Real pretrained models, for containers that cannot reach the hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = [
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
]


def download(model, cache=None):
    """Return its folder. Files are fetched by name, because a mirror may not list them."""
    paths = [hf_hub_download(model, name, cache_dir=cache) for name in _FILES]
    return Path(paths[0]).parent
