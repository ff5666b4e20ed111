"""A model's folder: config.json, model.safetensors and tokenizer.json. Loading one never runs code from it.

config.json holds checksums of all that decides the model's scores: `checksums` has those of the files as hchunk saved
them, and `accepted` those of the edits that the user meant.
"""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from hchunk import migrations
from hchunk.config import ArmConfig, Context, DataConfig, Section
from hchunk.config.arm import MATCH
from hchunk.config.base import validate
from hchunk.config.data import Source
from hchunk.errors import HchunkError, naming
from hchunk.model.chunkers import needs_rate
from hchunk.model.language_model import BYTES, LanguageModel, ModelSize
from hchunk.model.plugins.parts import with_options
from hchunk.model.plugins.registry import require_unchanged
from hchunk.model.storage.private_paths import save_paths, with_paths, without_paths
from hchunk.support.files import (
    model_format,
    read_plain_json,
    replacing,
    rewrite_json,
    utf8_path,
    write_json,
    write_text,
)
from hchunk.support.hashing import file_hash, json_hash
from hchunk.tokenizers import Characters, Codec, load_tokenizer
from hchunk.tokenizers.edits import transformers_settings, with_start_token, without_start_token
from hchunk.tokenizers.sources import REFERENCE

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHECKED = CONFIG, WEIGHTS, TOKENIZER, REFERENCE


class Origin(Section):
    """How a model was trained."""

    data: DataConfig
    train_hash: str
    held_out_hash: str
    budget: float
    flops: int
    steps: int
    bytes_trained: int
    epochs: float
    seconds: float
    seed: int
    setups: tuple[str, ...] = ()  # the hardware and the precision; more than one if a resumed run changed them
    commit: str | None = None  # hchunk's, if it is known
    plugins: dict[str, str | None] = Field(default_factory=dict)  # the hash of each one's code, if it is known
    validation_rise: float = 0  # the share by which its last score on the validation curve exceeds its best

    @property
    def precision(self) -> str:
        """The lowest precision of any of the training. Each of the `setups` contains its `Setup.precision`."""
        return next((half for half in ("bfloat16", "float16") if half in " ".join(self.setups)), "float32")


class ModelConfig(Section):
    """What config.json holds."""

    context: Context
    arm: ArmConfig
    origin: Origin | None  # None for a converted model, which hchunk did not train
    checksums: Mapping[str, str] = {}
    accepted: Mapping[str, str] = {}
    tokenizer_file: str | None = None  # the file of `LanguageModel.subwords`; it is worked out, and never saved


@dataclass(frozen=True)
class ModelFolder:
    """Reads, checks and writes one model's folder. Every call reads the files anew."""

    path: Path

    @property
    def exists(self) -> bool:
        """Whether config.json exists. It is written last, so it marks a finished model."""
        return (self.path / CONFIG).is_file()

    def require(self) -> None:
        """Raise `HchunkError`, which says what the folder holds instead, unless the model exists."""
        if self.exists:
            return
        if arms := [str(file.parent) for file in sorted(self.path.glob(f"*/{CONFIG}"))]:
            raise HchunkError(f"{self.path}: not a model folder. Name one of its models: {', '.join(arms)}.")
        if (self.path / WEIGHTS).exists():
            raise HchunkError(f"{self.path / CONFIG}: is missing, so the weights beside it cannot be used.")
        raise HchunkError(f"{self.path}: " + ("holds no finished model." if self.path.is_dir() else "no such folder."))

    def config(self) -> ModelConfig:
        """Read config.json, with the paths that the model's run keeps for it."""
        self.require()
        if model_format(self.path) in ("transformers", "official"):
            raise HchunkError(f"{self.path}: is in another format. Convert it: hchunk convert {self.path} --out DIR")
        content = migrations.model(self._json(), path := self.path / CONFIG)
        config = validate(ModelConfig, with_paths(self.path, content), str(path))
        self.check([CONFIG])
        return config

    def buildable_config(self) -> ModelConfig:
        """Read config.json, and check that it leaves nothing open and that it has the plug-ins of its training."""
        config = self.config()
        with naming(str(self.path / CONFIG)):
            with_options(config.arm)
            require_unchanged(config.origin.plugins if config.origin else {})
            if config.arm.layout.open or config.arm.ngram_rows == MATCH or needs_rate(config.arm):
                raise HchunkError("the layout's depth, ngram_rows or the chunker's bytes_per_chunk is not filled in.")
        return config

    def origin(self) -> Origin:
        if (origin := self.config().origin) is None:
            raise HchunkError(f"{self.path}: was converted, so hchunk does not know how it was trained, or on what.")
        return origin

    def sources(self) -> list[Source]:
        """The sources of every split of the model's run. There are none if it was converted, or if it is gone."""
        origin = self.config().origin if self.exists else None
        return origin.data.all_sources if origin else []

    def sizes(self) -> ModelSize:
        """Count the model's parameters without reading its weights."""
        return self.without_weights().sizes()

    def without_weights(self) -> LanguageModel:
        return self._build(self.buildable_config())

    def load(self, device: torch.device) -> LanguageModel:
        config, edited = self.buildable_config(), self.check()
        return replace(with_weights(self._build(config), self.path / WEIGHTS, device), folder=self.path, edited=edited)

    def holds_weights_of(self, model: LanguageModel) -> bool:
        ours, stored = model.network.state_dict(), self.load(torch.device("cpu")).network.state_dict()
        return ours.keys() == stored.keys() and all(torch.equal(ours[name].cpu(), stored[name]) for name in ours)

    def _build(self, config: ModelConfig) -> LanguageModel:
        """Build the model on the meta device, so that only the file's own tensors are ever allocated."""
        subwords = None
        if config.tokenizer_file and (subwords := load_tokenizer(path := self.path / config.tokenizer_file)).loses:
            raise HchunkError(f"{path}: scores through it would be wrong, because {subwords.loses}.")
        return LanguageModel.build(config.arm, subwords, config.context, "meta", alphabet_in(self.path, config.arm))

    def save(self, model: LanguageModel, origin: Origin | None, *, in_run: bool = False) -> None:
        """Write the model. The folder gets no local path. If it is `in_run`, those are kept beside it."""
        with replacing(self.path / WEIGHTS) as scratch:
            save_file(model.network.state_dict(), scratch)
        self.save_all_but_weights(model, origin, in_run=in_run)

    def save_all_but_weights(self, model: LanguageModel, origin: Origin | None, *, in_run: bool) -> None:
        for name, text in _tokenizer_files(model).items():
            write_text(self.path / name, text)
        config = ModelConfig.model_construct(context=model.network.context, arm=model.arm, origin=origin)
        whole = config.model_dump(include={"context", "arm", "origin"})
        checksums = {"checksums": self.checksums(without_paths(whole))}
        if in_run:
            save_paths(self.path, whole | checksums)
        write_json(self.path / CONFIG, without_paths(whole) | checksums)

    def record_paths(self, arm: ArmConfig | None, data: DataConfig) -> None:
        """Record beside the model where its corpus is now, and what its run's `arm` names."""
        if (config := self.config()).origin:
            places = {"arm": (arm or config.arm).model_dump(), "origin": {"data": data.model_dump()}}
            save_paths(self.path, places | {"checksums": config.checksums})

    def checksums(self, content: dict[str, Any] | None = None) -> dict[str, str]:
        """Compute the checksum of each file as it is now. `content` stands in for a config.json yet to be written."""
        names = (name for name in CHECKED if name == CONFIG or (self.path / name).exists())
        return {name: self._checksum(name, content or self._json()) for name in names}

    def check(self, names: Iterable[str] = CHECKED) -> tuple[str, ...]:
        """Return those of the files that have an accepted edit. Raise `HchunkError` for any other change."""
        edits, accepted = self._edits(names), self._recorded(self._json(), "accepted")
        if changed := [str(self.path / name) for name in edits if edits[name] != accepted.get(name)]:
            raise HchunkError(
                f"{' and '.join(changed)}: not what this model was saved with, since the checksum in its {CONFIG} "
                "differs. Restore the original, or if the edit was meant, run: "
                f"hchunk accept {shlex.quote(str(self.path))}"
            )
        return tuple(edits)

    def is_edited(self) -> bool:
        """Whether an accepted edit is still in place. The weights are read only if one was ever accepted."""
        return bool(self.config().accepted and self.check())

    @contextmanager
    def accepting(self) -> Iterator[list[str]]:
        """Accept the files as they are now, and yield the edited ones. If the block fails, nothing is accepted."""
        self.require()
        if not self._recorded(content := self._json(), "checksums"):
            raise HchunkError(f"{self.path / CONFIG}: has no checksums, so the model loads with or without an edit.")
        self._accept(edits := self._edits(CHECKED))
        try:
            yield list(edits)
        except HchunkError:
            self._accept(content.get("accepted", {}))
            raise

    def check_repairable(self) -> None:
        """Raise `HchunkError` for damage that only training could mend. A lost tokenizer can be made again."""
        config = self.config()
        if not (weights := self.path / WEIGHTS).exists():
            raise HchunkError(f"{weights}: is missing, and cannot be rebuilt from the run's other files. Restore it.")
        lost = self.lost_tokenizers()
        self.check(name for name in CHECKED if name not in lost)
        if not config.checksums:  # Its files can then only be checked for being readable.
            self._checksum(TOKENIZER, {})
            try:
                with utf8_path(weights) as path:
                    safe_open(path, "numpy")
            except (OSError, SafetensorError) as error:
                raise HchunkError(f"{weights}: cannot be read ({error}).") from error

    def lost_tokenizers(self) -> list[str]:
        """List the missing or unreadable tokenizer files. With no checksums to verify new ones, list none."""
        checksums, lost = self.config().checksums, []
        for name in [TOKENIZER, *[REFERENCE, TOKENIZER_CONFIG] * (REFERENCE in checksums)] if checksums else ():
            try:
                json.loads((self.path / name).read_bytes())
            except (FileNotFoundError, ValueError, RecursionError):
                lost.append(name)
        return lost

    def restore_tokenizers(self, model: LanguageModel) -> list[Path]:
        """Write the lost tokenizer files again, from the run's untrained `model`. Returns their paths."""
        config, lost = self.config(), self.lost_tokenizers()
        for name in lost:
            text = model.bpe.to_json() if name == config.tokenizer_file else _tokenizer_files(model)[name]
            if name in config.checksums and json_checksum(text) != config.checksums[name]:
                raise HchunkError(
                    f"{self.path / name}: is missing or damaged, and the config now gives another tokenizer. "
                    f"Restore it, or remove {self.path} to train that arm again."
                )
            write_text(self.path / name, text)
        return [self.path / name for name in lost]

    def _json(self) -> dict[str, Any]:
        return read_plain_json(self.path / CONFIG)

    def _accept(self, edits: dict[str, str]) -> None:
        if (content := self._json()).get("accepted", {}) != edits:
            rewrite_json(self.path / CONFIG, content | {"accepted": edits})

    def _edits(self, names: Iterable[str]) -> dict[str, str]:
        """The new checksum of each of these files that differs from what was saved."""
        saved = self._recorded(content := self._json(), "checksums")
        found = {name: self._checksum(name, content) for name in names if name in saved}
        return {name: checksum for name, checksum in found.items() if checksum != saved[name]}

    def _recorded(self, content: dict[str, Any], key: str) -> dict[str, str]:
        if not isinstance(found := content.get(key, {}), dict) or found.keys() - CHECKED:
            raise HchunkError(f"{self.path / CONFIG}: {key}: should have a checksum for some of {', '.join(CHECKED)}.")
        return found

    def _checksum(self, name: str, content: dict[str, Any]) -> str:
        if name == CONFIG:  # The corpus is left out, since it may move and has hashes of its own.
            origin = content["origin"] | {"data": None} if isinstance(content.get("origin"), dict) else None
            return json_checksum(json.dumps([content.get("context"), content.get("arm"), origin]))
        try:
            return file_hash(self.path / name) if name == WEIGHTS else json_checksum((self.path / name).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise HchunkError(f"{self.path / name}: cannot be read ({error}).") from error


def arms_in(run: Path) -> list[Path]:
    """The model folders in a folder. They come in its run's order, since each arm is compared with those before it."""
    found = sorted(file.parent for file in run.glob("*/config.json"))
    order = []
    with suppress(HchunkError):  # The results may be missing or damaged, and the models need none.
        order = list(read_plain_json(run / "results.json").get("arms", ())) if found else []
    return sorted(found, key=lambda folder: [*order, folder.name].index(folder.name))


def json_checksum(text: str | bytes) -> str:
    """Hash JSON so that line ends, indents, the order of keys, and 1 against 1.0 make no difference."""
    return json_hash(json.loads(text, parse_int=float))


def _tokenizer_files(model: LanguageModel) -> dict[str, str]:
    """The text of each tokenizer file, by its name. tokenizer.json always gives the ids that the model reads."""
    if model.arm.tokenizer:
        return {TOKENIZER: model.bpe.to_json()}
    settings = json.dumps(transformers_settings(model.network.context), indent=2) + "\n"
    reference = {REFERENCE: model.subwords.to_json()} if model.subwords else {}
    return {TOKENIZER: with_start_token(model.alphabet), TOKENIZER_CONFIG: settings} | reference


def alphabet_in(folder: Path, arm: ArmConfig) -> Codec:
    """Return what the folder's model reads in place of tokens. Its tokenizer.json lists any characters."""
    if not arm.characters:
        return BYTES
    pieces = without_start_token(load_tokenizer(folder / TOKENIZER)).pieces
    with naming(str(folder / TOKENIZER)):
        return Characters.of(pieces)


def with_weights(model: LanguageModel, path: Path, device: torch.device, prefix: str = "") -> LanguageModel:
    """Give a model on the meta device the weights in a file, whose names may begin with `prefix`."""
    try:
        types = {name: tensor.dtype for name, tensor in model.network.state_dict().items()}
        with utf8_path(path) as file:
            weights = {name.removeprefix(prefix): tensor for name, tensor in load_file(file).items()}
        for name in weights.keys() & types.keys():  # A user may have stored them in half precision.
            weights[name] = weights[name].to(types[name]) if weights[name].is_floating_point() else weights[name]
        model.network.load_state_dict(weights, assign=True)
    except (OSError, SafetensorError) as error:
        raise HchunkError(f"{path}: cannot be read ({error}).") from error
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise HchunkError(f"{path}: does not fit config.json and tokenizer.json ({cause}).") from error
    model.network.to(device)
    return model
