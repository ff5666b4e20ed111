"""Score a causal language model from transformers, named `hf:NAME_OR_FOLDER`, by the rules for hchunk's own.

This module reads the model's files, and gives transformers only a config and tensors. So transformers opens no pickle,
runs no code from the model, and never sees the text.
"""

import glob
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hchunk.errors import HchunkError, naming, require
from hchunk.evaluation.scoring import Tally, inference
from hchunk.model.devices import explaining_failures
from hchunk.support.files import MAX_JSON_BYTES, model_format, read_bounded, utf8_path
from hchunk.support.hub import Repository
from hchunk.tokenizers import Ids, Subwords, load_tokenizer, spec
from hchunk.tokenizers.edits import without_nfc
from hchunk.tokenizers.sources import FILE, FILES, file_in

PREFIX = "hf:"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", _INDEX]
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")

# Takes glob patterns, and returns a local folder that holds the model's files that match them.
Fetch = Callable[[list[str]], Path]


def is_pretrained(source: str) -> bool:
    """True if `source` names a transformers model, and is not a local path that starts with `hf:`."""
    return source.startswith(PREFIX) and not os.path.lexists(source)


@dataclass
class Pretrained:
    """A transformers model whose files are fetched and checked. Its weights stay on disk until `load`."""

    name: str
    config: Any
    weights: list[Path]
    tokenizer: Subwords
    known: int  # the number of ids that both the model and its tokenizer have
    start: int  # the id of the token that is put before each window
    positions: int | None  # the most tokens that the model reads at once, which `load` may lower

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        """Fetch and check the files of the model `hf:NAME_OR_FOLDER`. Raise if it cannot be scored exactly."""
        with naming(name):
            transformers, fetch = require("transformers", "hf"), _fetcher(name.removeprefix(PREFIX))
            folder = fetch(_SMALL_FILES)
            config = _read_config(transformers, folder)
            text = config.get_text_config()
            tokenizer = _fit_to_model(_read_tokenizer(folder, fetch), text.vocab_size)
            tokenizer.name = f"{name}: its tokenizer"
            known = min(tokenizer.vocab_size, text.vocab_size)
            start = _start_id(folder, text, tokenizer, known)
            limits = (getattr(text, key, None) for key in _POSITION_KEYS)
            positions = next((limit for limit in limits if limit and limit > 0), None)
            return cls(name, config, _weight_files(folder, fetch), tokenizer, known, start, positions)

    def load(self, device: torch.device) -> "Loaded":
        """Build the network in float32 on `device`, and check that it is causal."""
        with naming(self.name), explaining_failures("Loading", "It is held in float32.", "--device cpu"):
            loaded = Loaded(self, _build_network(self.config, self.weights).to(device, torch.float32).eval(), device)
            self.positions = min(_positions_after_padding(loaded.network), default=self.positions)
            loaded.check_causal()
        return loaded

    def warnings(self, tally: Tally) -> Iterator[str]:
        """Yield the warnings about how this model was scored on the windows of `tally`."""
        start = self.tokenizer.pieces[self.start].decode(errors="replace")
        yield f"each window is scored after its token {start}."
        if self.positions and (long := int((tally.units > self.positions).sum())):
            yield (
                f"{long:,} of {len(tally.units):,} windows have more tokens than its {self.positions:,} positions. "
                "Their later tokens are scored too, but do not see the window's start. A smaller --context avoids that."
            )


@dataclass(frozen=True)
class Loaded:
    """A `Pretrained` model on a device, ready for scoring."""

    source: Pretrained
    network: Any
    device: torch.device

    @property
    def tokenizer(self) -> Subwords:
        return self.source.tokenizer

    def costs(self, batch: list[Ids]) -> tuple[Tensor, list[Ids]]:
        """Return each token's loss in nats, and the number of tokens in each window.

        Windows are scored one at a time, so that no padding changes a score and a large vocabulary's logits fit.
        """
        losses = [F.cross_entropy(*step, reduction="none") for ids in batch for step in self._steps(ids)]
        return torch.cat(losses), [np.array(list(map(len, batch)))]

    def log_probabilities(self, batch: list[Ids]) -> Iterator[Tensor]:
        """Yield the whole prediction at each position of each window, [T, vocabulary]."""
        return (torch.cat([logits.log_softmax(1) for logits, _ in self._steps(ids)]) for ids in batch)

    def _steps(self, ids: Ids) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield logits, with the tokens of one window that they predict.

        A window that is longer than the model's context is scored in steps of half that context, each token once.
        """
        if len(unknown := ids[ids >= self.source.known]):
            raise HchunkError(
                f"{self.source.name}: the model has no token for {self.tokenizer.pieces[unknown[0]]!r}, which the "
                "text holds. Leaving that out would make its score too good: score a text without it."
            )
        row = torch.from_numpy(np.append(self.source.start, ids)).to(self.device)
        span, done = self.source.positions or len(ids), 0
        while done < len(ids):
            end = min(len(ids), done + (max(1, span // 2) if done else span))
            logits = self._logits(row[max(0, end - span) : end])[done - end :]
            yield logits, row[done + 1 : end + 1]
            done = end

    def _logits(self, ids: Tensor) -> Tensor:
        # Without a mask, a model may take its own start token for padding.
        inputs = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        return self.network(**inputs, use_cache=False, return_dict=True).logits[0].float()

    def check_causal(self) -> None:
        """Refuse a model that sees later tokens. transformers also offers encoders, such as BERT, as causal models."""
        size, count = self.source.known, min(self.source.positions or 8, 8)
        ids = torch.linspace(size // 2, size - 1, count, device=self.device).long()
        changed = torch.cat([ids[:1], ids[1:] // 2])
        with inference(self, "float32"):
            one, other = self._logits(ids)[0], self._logits(changed)[0]
        if (one - other).abs().max() > 1e-4 * (one - one.mean()).abs().max() + 1e-5 * one.abs().max():
            raise HchunkError("is not a causal model: later tokens change its earlier predictions.")


def _fetcher(source: str) -> Fetch:
    """Return the function that fetches the model's files. For a local folder it only returns that folder."""
    if repository := Repository.named(source):
        return repository.fetch
    if not source or not (folder := Path(source).expanduser()).is_dir():
        raise HchunkError("no such folder. Write hf:FOLDER, or hf:OWNER/NAME for a model on the Hub.")
    return lambda _: folder


def _read_settings(path: Path) -> dict[str, Any]:
    """Read one of the model's JSON files, without the keys that could make transformers run code."""
    try:
        content = json.loads(read_bounded(path, MAX_JSON_BYTES), object_hook=_without_implementations)
    except FileNotFoundError:
        raise HchunkError(f"has no {path.name}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise HchunkError(f"{path.name} cannot be read as JSON ({error}).") from error
    if not isinstance(content, dict):
        raise HchunkError(f"{path.name} is not a JSON object.")
    return content


def _without_implementations(content: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that can name a kernel on the Hub, which transformers would fetch and run."""
    return {key: value for key, value in content.items() if "_implementation" not in key}


def _read_config(transformers: Any, folder: Path) -> Any:
    """Return the transformers config. Raise unless it is of an unquantized causal model that transformers knows."""
    content = _read_settings(folder / "config.json")
    kind = content.get("model_type")
    if model_format(folder) in ("transformers", "official"):
        raise HchunkError(f"`hchunk convert` makes an ordinary model of it, which needs no {PREFIX}")
    if model_format(folder) == "hchunk":
        raise HchunkError(f"is one of hchunk's own models. Leave out {PREFIX}")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise HchunkError(
            f'config.json: transformers {transformers.__version__} has no model_type "{kind}", '
            "and hchunk never runs a model's own code."
        )
    try:
        # transformers decodes some values, such as its spelling of infinity, only when it reads them from a file.
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(content))
            config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    except Exception as error:  # Each model checks its config in its own way.
        raise HchunkError(f"config.json: {' '.join(str(error).split())[:300]}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise HchunkError(f'is not a causal model: its model_type is "{kind}".')
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config())):
        raise HchunkError("is quantized, so it cannot be scored in float32. Name the model that it was made from.")
    return config


def _read_tokenizer(folder: Path, fetch: Fetch) -> Subwords:
    """Load the model's tokenizer. Raise if its files alone do not determine the ids that the model was trained on."""
    path = file_in(folder if (folder / FILE).is_file() else fetch(list(FILES)))
    # Tokenizer classes other than Llama's and Gemma's may renumber the tokens, or keep a pattern in their code.
    if path.name != FILE and path.suffix != ".txt":
        settings = folder / "tokenizer_config.json"
        kind = _read_settings(settings).get("tokenizer_class") if settings.exists() else ""
        if not str(kind).startswith(("Llama", "Gemma")):
            raise HchunkError(f"has no {FILE}. Save its tokenizer with save_pretrained, which writes one.")
    return load_tokenizer(path)


def _fit_to_model(tokenizer: Subwords, size: int) -> Subwords:
    """Remove the tokenizer's NFC normalizer, and the added tokens that a model of `size` ids lacks.

    The text of a removed token is then spelled with other tokens.
    """
    if not tokenizer.loses and tokenizer.special.issuperset(range(size, tokenizer.vocab_size)):
        return tokenizer
    content = without_nfc(tokenizer.spec)
    return Subwords.adopted(content | {"added_tokens": [one for one in content["added_tokens"] if one["id"] < size]})


def _positions_after_padding(network: torch.nn.Module) -> Iterator[int]:
    """Yield the number of positions in each position embedding that has a row for padding.

    Models such as RoBERTa start their positions after that row, so they have fewer than their config says.
    """
    for name, table in network.named_modules():
        if isinstance(table, torch.nn.Embedding) and "position" in name and table.padding_idx is not None:
            yield table.num_embeddings - table.padding_idx - 1


def _start_id(folder: Path, config: Any, tokenizer: Subwords, known: int) -> int:
    """Find the id of the start token, or else that of the end-of-text token."""
    path, ids = folder / "tokenizer_config.json", spec.vocabulary(tokenizer.spec)
    names, candidates = _read_settings(path) if path.is_file() else {}, []
    for key in ("bos_token", "eos_token"):
        name, configured = names.get(key), getattr(config, f"{key}_id", None)
        candidates.append(ids.get(str(name.get("content") if isinstance(name, dict) else name)) if name else None)
        candidates += configured if isinstance(configured, list) else [configured]
    if not (usable := [token for token in candidates if isinstance(token, int) and 0 <= token < known]):
        raise HchunkError("has no start or end-of-text token to predict a first token from. Set bos_token_id.")
    # A special token is preferred: a config that sets no id gets its class's default, which may be an ordinary token.
    return min(usable, key=lambda token: token not in tokenizer.special)


def _weight_files(folder: Path, fetch: Fetch) -> list[Path]:
    """Fetch the model's safetensors file or its shards, and return their paths."""
    names = ["model.safetensors"]
    if (folder / _INDEX).is_file() and not (folder / names[0]).is_file():
        shards = _read_settings(folder / _INDEX).get("weight_map")
        names = sorted({Path(str(name)).name for name in shards.values()}) if isinstance(shards, dict) else names
    fetch([glob.escape(name) for name in names if name.endswith(".safetensors")])
    for name in names:
        if not (name.endswith(".safetensors") and (folder / name).is_file()):
            raise HchunkError(f"has no safetensors file {name}. Weights in a pickle can run code, and are never read.")
    return [folder / name for name in names]


def _build_network(config: Any, weights: list[Path]) -> Any:
    """Build the transformers model from its config and weights. Raise if a weight is missing or misshapen."""
    transformers = require("transformers", "hf")
    tensors: dict[str, Tensor] = {}
    for path in weights:
        try:
            with utf8_path(path) as file:
                tensors |= load_file(file)
        except (OSError, SafetensorError) as error:
            raise HchunkError(f"{path.name} cannot be read ({error}).") from error
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if isinstance(config.get_text_config(), kind.config_class):  # Only a multimodal model's text part is built.
        config = config.get_text_config()
    try:
        # Eager attention is every model's reference. The fused kinds leave out parts, such as Gemma 2's soft cap.
        network, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            use_kernels=False,  # Otherwise transformers fetches kernels from the Hub and runs them.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (ImportError, KeyError, TypeError, ValueError) as error:
        raise HchunkError(f"transformers cannot build it ({' '.join(str(error).split())[:300]}).") from error
    # transformers fills missing and misshapen weights with random numbers.
    if unfit := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise HchunkError(
            f"its weights do not fit config.json: {len(unfit)} are missing or misshapen, as {unfit[0]} is."
        )
    return network
