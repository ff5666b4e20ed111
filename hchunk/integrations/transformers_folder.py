"""Writes and reads the folders that transformers opens after `import hchunk.hf`, without importing transformers."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from hchunk import migrations
from hchunk.config.base import validate
from hchunk.errors import HchunkError, naming
from hchunk.model.language_model import LanguageModel
from hchunk.model.plugins.parts import plugins_of, with_options
from hchunk.model.plugins.registry import hashes, require_unchanged
from hchunk.model.storage.folder import CHECKED, WEIGHTS, ModelConfig, ModelFolder, alphabet_in, with_weights
from hchunk.model.storage.private_paths import without_paths
from hchunk.support.files import FORMAT_VERSION, read_plain_json, replacing, write_text
from hchunk.tokenizers import load_tokenizer
from hchunk.tokenizers.edits import transformers_settings, with_start_token, without_start_token

MODEL_TYPE = "hchunk"
PREFIX = "network."  # of the weights' names


def save_for_transformers(folder: Path, model: LanguageModel) -> None:
    tokenizer, context = model.tokenizer, model.network.context
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.vocab_size)
    with replacing(folder / WEIGHTS) as scratch:
        save_file(model.network.state_dict(prefix=PREFIX), scratch, {"format": "pt"})
    write_text(folder / "tokenizer.json", with_start_token(tokenizer))
    _write(folder / "tokenizer_config.json", transformers_settings(context))
    _write(folder / "generation_config.json", special | {"suppress_tokens": tokenizer.mute.tolist() or None})
    config = {
        "model_type": MODEL_TYPE,
        "architectures": ["HchunkForCausalLM"],
        "hchunk_format": FORMAT_VERSION,
        "arm": without_paths({"arm": model.arm.model_dump()})["arm"],
        "context": context,
        "plugins": hashes(plugins_of(model.arm)),
        "vocab_size": tokenizer.vocab_size + 1,
    }
    _write(folder / "config.json", config | special | {"checksums": ModelFolder(folder).checksums(config)})


def _write(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


def model_config(content: dict[str, Any], path: Path) -> ModelConfig:
    """Validate hchunk's keys in the `content` of a config.json for transformers. `path` is for messages."""
    ours = {"format_version": content.get("hchunk_format"), "origin": None}
    ours |= {key: content.get(key) for key in ("arm", "context")}
    config = validate(ModelConfig, migrations.model(ours, path), str(path))
    arm = with_options(config.arm, f"{path}: arm.")
    with naming(str(path)):
        require_unchanged(content.get("plugins") or {})
    return config.model_copy(update={"arm": arm})


def check_saved(folder: Path) -> None:
    """Verify the checksums of the files that exist. The tokenizer is saved separately, so it may be missing."""
    ModelFolder(folder).check(name for name in CHECKED if (folder / name).exists())


def load_from_transformers(folder: Path) -> LanguageModel:
    """Read what `save_for_transformers` wrote, or `save_pretrained` after it."""
    config = model_config(read_plain_json(folder / "config.json"), folder / "config.json")
    check_saved(folder)
    path = folder / "tokenizer.json"
    if (config.arm.tokenizer or config.arm.characters) and not path.is_file():
        raise HchunkError(f"{path}: no such file. Save the tokenizer beside the model, with save_pretrained.")
    bpe = without_start_token(load_tokenizer(path)) if config.arm.tokenizer else None
    model = LanguageModel.build(config.arm, bpe, config.context, "meta", alphabet_in(folder, config.arm))
    return with_weights(model, folder / WEIGHTS, torch.device("cpu"), PREFIX)
