"""Score a causal language model from transformers, named `hf:NAME_OR_FOLDER`, by the same rules as ours.

The files are read here, and transformers gets only a config and tensors. So it opens no pickle, runs no code from the
model, and never sees the text.
"""

import glob
import json
import logging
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
from hchunk.integrations.hub import Repository
from hchunk.model.devices import explaining_failures
from hchunk.model.storage.folder import is_convertible
from hchunk.support.files import MAX_JSON_BYTES, read_bounded, utf8_path
from hchunk.tokenizers import Ids, Subwords, load_tokenizer, spec
from hchunk.tokenizers.mending import without_nfc
from hchunk.tokenizers.sources import FILE, FILES, file_in

log = logging.getLogger("hchunk")

PREFIX = "hf:"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", _INDEX]
_POSITION_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def is_pretrained(source: str) -> bool:
    return source.startswith(PREFIX) and not os.path.lexists(source)


@dataclass
class Pretrained:
    """A model whose files are fetched and checked. Its weights stay on disk until `load`."""

    name: str
    config: Any
    weights: list[Path]
    tokenizer: Subwords
    known: int  # the number of ids that both the model and its tokenizer have
    start: int  # the id that each window is scored after
    positions: int | None  # the most tokens that the model reads at once, which `load` may lower

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        with naming(name):
            transformers, fetch = require("transformers", "hf"), _fetcher(name.removeprefix(PREFIX))
            folder = fetch(_SMALL_FILES)
            config = _config(transformers, folder)
            text = config.get_text_config()
            tokenizer = _fitted(_tokenizer(folder, fetch), text.vocab_size)
            tokenizer.name = f"{name}: its tokenizer"
            known = min(tokenizer.vocab_size, text.vocab_size)
            start = _start(folder, text, tokenizer, known)
            limits = (getattr(text, key, None) for key in _POSITION_KEYS)
            positions = next((limit for limit in limits if limit and limit > 0), None)
            return cls(name, config, _weights(folder, fetch), tokenizer, known, start, positions)

    def load(self, device: torch.device) -> "Loaded":
        with naming(self.name), explaining_failures("Loading", "It is held in float32.", "--device cpu"):
            loaded = Loaded(self, _network(self.config, self.weights).to(device, torch.float32).eval(), device)
            self.positions = min(_numbered_positions(loaded.network), default=self.positions)
            loaded.check_causal()
        return loaded

    def warnings(self, tally: Tally) -> Iterator[str]:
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
        """Score one window at a time, so that no padding changes a score and a large vocabulary's logits fit."""
        return torch.cat([nats for ids in batch for nats in self._window(ids)]), [np.array(list(map(len, batch)))]

    def _window(self, ids: Ids) -> Iterator[Tensor]:
        """Yield each token's nats once. Past the model's positions, its view slides by half of them at a time."""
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
            yield F.cross_entropy(logits, row[done + 1 : end + 1], reduction="none")
            done = end

    def _logits(self, ids: Tensor) -> Tensor:
        # Without a mask, a model may take its own start token for padding.
        inputs = {"input_ids": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        return self.network(**inputs, use_cache=False, return_dict=True).logits[0].float()

    def check_causal(self) -> None:
        """Refuse a model that sees later tokens. transformers also offers encoders, such as BERT, as causal models."""
        known, count = self.source.known, min(self.source.positions or 8, 8)
        ids = torch.linspace(known // 2, known - 1, count, device=self.device).long()
        changed = torch.cat([ids[:1], ids[1:] // 2])
        with inference(self, "float32"):
            one, other = self._logits(ids)[0], self._logits(changed)[0]
        if (one - other).abs().max() > 1e-4 * (one - one.mean()).abs().max() + 1e-5 * one.abs().max():
            raise HchunkError("is not a causal model: later tokens change its earlier predictions.")


def _fetcher(source: str) -> Callable[[list[str]], Path]:
    if repository := Repository.named(source):
        return repository.fetch
    if not source or not (folder := Path(source).expanduser()).is_dir():
        raise HchunkError("no such folder. Write hf:FOLDER, or hf:OWNER/NAME for a model on the Hub.")
    return lambda _: folder


def _json(path: Path) -> dict[str, Any]:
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


def _config(transformers: Any, folder: Path) -> Any:
    content = _json(folder / "config.json")
    kind = content.get("model_type")
    if is_convertible(content):
        raise HchunkError(f"`hchunk convert` makes an ordinary model of it, which needs no {PREFIX}")
    if kind is None and "arm" in content:
        raise HchunkError(f"is one of hchunk's own models. Leave out {PREFIX}")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise HchunkError(
            f'config.json: transformers {transformers.__version__} has no model_type "{kind}", '
            "and hchunk never runs a model's own code."
        )
    try:
        # Only from a file does transformers read all that it writes, such as its spelling of infinity.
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


def _tokenizer(folder: Path, fetch: Callable[[list[str]], Path]) -> Subwords:
    path = file_in(folder if (folder / FILE).is_file() else fetch(list(FILES)))
    # Other classes renumber a SentencePiece model's tokens, or hold a tiktoken file's pattern in their code.
    if path.name != FILE and path.suffix != ".txt":
        kind = _json(settings).get("tokenizer_class") if (settings := folder / "tokenizer_config.json").exists() else ""
        if not str(kind).startswith(("Llama", "Gemma")):
            raise HchunkError(f"has no {FILE}. Save its tokenizer with save_pretrained, which writes one.")
    return load_tokenizer(path)


def _fitted(tokenizer: Subwords, size: int) -> Subwords:
    """Skip NFC, and the tokens that were added to the tokenizer but not to its model. Others then spell their text."""
    if not tokenizer.loses and tokenizer.special.issuperset(range(size, tokenizer.vocab_size)):
        return tokenizer
    content = without_nfc(tokenizer.spec)
    return Subwords.adopted(content | {"added_tokens": [one for one in content["added_tokens"] if one["id"] < size]})


def _numbered_positions(network: torch.nn.Module) -> Iterator[int]:
    """RoBERTa and its kin number positions from behind the padding's row, so they have fewer than their config says."""
    for name, table in network.named_modules():
        if isinstance(table, torch.nn.Embedding) and "position" in name and table.padding_idx is not None:
            yield table.num_embeddings - table.padding_idx - 1


def _start(folder: Path, config: Any, tokenizer: Subwords, known: int) -> int:
    """Find the id of the start token, or else that of the end-of-text token."""
    path, ids = folder / "tokenizer_config.json", spec.vocabulary(tokenizer.spec)
    names, candidates = _json(path) if path.is_file() else {}, []
    for key in ("bos_token", "eos_token"):
        name, configured = names.get(key), getattr(config, f"{key}_id", None)
        candidates.append(ids.get(str(name.get("content") if isinstance(name, dict) else name)) if name else None)
        candidates += configured if isinstance(configured, list) else [configured]
    if not (usable := [token for token in candidates if isinstance(token, int) and 0 <= token < known]):
        raise HchunkError("has no start or end-of-text token to predict a first token from. Set bos_token_id.")
    # A config that sets none has its class's default, which may be an ordinary token here.
    return min(usable, key=lambda token: token not in tokenizer.special)


def _weights(folder: Path, fetch: Callable[[list[str]], Path]) -> list[Path]:
    names = ["model.safetensors"]
    if (folder / _INDEX).is_file() and not (folder / names[0]).is_file():
        shards = _json(folder / _INDEX).get("weight_map")
        names = sorted({Path(str(name)).name for name in shards.values()}) if isinstance(shards, dict) else names
    fetch([glob.escape(name) for name in names if name.endswith(".safetensors")])
    for name in names:
        if not (name.endswith(".safetensors") and (folder / name).is_file()):
            raise HchunkError(f"has no safetensors file {name}. Weights in a pickle can run code, and are never read.")
    return [folder / name for name in names]


def _network(config: Any, weights: list[Path]) -> Any:
    transformers = require("transformers", "hf")
    tensors: dict[str, Tensor] = {}
    for path in weights:
        try:
            with utf8_path(path) as file:
                tensors |= load_file(file)
        except (OSError, SafetensorError) as error:
            raise HchunkError(f"{path.name} cannot be read ({error}).") from error
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if isinstance(config.get_text_config(), kind.config_class):  # The language model of one that also sees images.
        config = config.get_text_config()
    try:
        # Eager attention is every model's reference. The fused kinds leave out parts, such as Gemma 2's soft cap.
        network, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            attn_implementation="eager",
            use_kernels=False,  # Else it fetches kernels from the Hub, and runs them.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (ImportError, KeyError, TypeError, ValueError) as error:
        raise HchunkError(f"transformers cannot build it ({' '.join(str(error).split())[:300]}).") from error
    # transformers would fill these with random numbers.
    if unfit := sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]):
        raise HchunkError(
            f"its weights do not fit config.json: {len(unfit)} are missing or misshapen, as {unfit[0]} is."
        )
    return network
