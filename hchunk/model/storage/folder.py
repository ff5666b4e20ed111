"""A model folder: config.json, model.safetensors and tokenizer.json. Loading one never runs code from it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hchunk.config import ArmConfig, Context, Section
from hchunk.config.arm import MATCH
from hchunk.config.data import Source
from hchunk.config.loading import validate
from hchunk.errors import HchunkError, naming
from hchunk.model.chunkers import needs_rate
from hchunk.model.embedding import Embedding
from hchunk.model.network import Network
from hchunk.model.plugins.parts import with_options
from hchunk.model.sequences import pack
from hchunk.model.storage.checksums import CONFIG, REFERENCE, TOKENIZER, WEIGHTS, check, with_checksums
from hchunk.model.storage.origin import Origin, save_paths, with_private_paths, without_paths
from hchunk.support.files import read_json, read_plain_json, replacing, unversioned, utf8_path, write_json, write_text
from hchunk.support.results import Result
from hchunk.tokenizers import Bytes, Codec, Ids, Subwords, load_tokenizer
from hchunk.tokenizers.edits import transformers_settings, with_start_token

TOKENIZER_CONFIG = "tokenizer_config.json"


class ModelConfig(Section):
    context: Context
    arm: ArmConfig
    origin: Origin | None  # None for a converted model, which hchunk did not train
    checksums: Mapping[str, str] = {}
    accepted: Mapping[str, str] = {}


class ModelSize(Result):
    layout: str
    vocab_size: int
    parameters: int
    embedding_parameters: int
    main_parameters: int | None = None  # of the innermost stack; absent in results of earlier releases
    earlier_flops: int | None = None


class Level(NamedTuple):
    stacks: str
    width: int
    parameters: int  # less those of the levels inside it


@dataclass(frozen=True)
class LanguageModel:
    """A network with its tokenizers: all that it takes to score text and find its boundaries."""

    arm: ArmConfig
    network: Network
    # A token model reads through it. A byte model keeps one to compare boundaries with, unless it was converted.
    subwords: Subwords | None
    folder: Path | None = None  # where it was loaded from
    edited: tuple[str, ...] = ()  # the files there that have an accepted edit

    @classmethod
    def build(cls, arm: ArmConfig, bpe: Subwords | None, context: int, device: torch.device | str) -> "LanguageModel":
        """In evaluation mode. On the meta device it has no weights, and draws no random numbers."""
        tokenizer = bpe if arm.tokenizer and bpe else BYTES
        with torch.device(device), torch.random.fork_rng(devices=[], enabled=device == "meta"):
            return cls(arm, Network(arm, tokenizer.vocab_size, context, tokenizer.most_tokens(context)).eval(), bpe)

    @property
    def bpe(self) -> Subwords:
        if self.subwords is None:
            raise HchunkError(f"{self.folder}: was converted, so it has no BPE to compare with. Name a tokenizer.")
        return self.subwords

    @property
    def tokenizer(self) -> Codec:
        return self.bpe if self.arm.tokenizer else BYTES

    @property
    def device(self) -> torch.device:
        return self.network.head.weight.device

    def costs(self, batch: list[Ids]) -> tuple[Tensor, list[Ids]]:
        """Each unit's cost in nats, and the sequences' lengths at each level."""
        output = self.network(pack(batch).to(self.device))
        targets = torch.from_numpy(np.concatenate(batch)).to(self.device)
        return F.cross_entropy(output.logits.float(), targets, reduction="none"), output.levels

    @property
    def embeddings(self) -> list[Embedding]:
        """The network's own, and that of an entropy chunker. Their tables have the same n-grams."""
        return [module for module in self.network.modules() if isinstance(module, Embedding)]

    def select_ngrams(self, ranked: Ids) -> None:
        for embedding in self.embeddings:
            embedding.select(ranked)

    def levels(self) -> list[Level]:
        """Outermost first. The embedding and the head belong to the outermost."""
        modules, layout = [self.network, *(stage.inner for stage in self.network.stages())], self.arm.layout
        counts = [*map(_parameters, modules), 0]
        return [
            Level(
                " and ".join(stack for stack, at in zip(layout.stacks, layout.levels, strict=True) if at == level),
                width,
                counts[level] - counts[level + 1],
            )
            for level, width in enumerate(self.arm.width)
        ]

    def sizes(self) -> ModelSize:
        main = [self.network.stage, *(stage.inner for stage in self.network.stages())][-1]
        return ModelSize(
            layout=str(self.arm.layout),
            vocab_size=self.tokenizer.vocab_size,
            parameters=_parameters(self.network),
            embedding_parameters=sum(map(_parameters, self.embeddings)),
            main_parameters=_parameters(main),
            earlier_flops=self.earlier_flops,
        )

    @property
    def earlier_flops(self) -> int | None:
        """What the model that this one started from had cost."""
        return self.arm.start_from.flops if self.arm.start_from else None


BYTES = Bytes()


def _parameters(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def is_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def is_convertible(config: dict[str, Any]) -> bool:
    """Whether a config.json is that of an official H-Net, or of one of our models in transformers' format."""
    return "arch_layout" in config or config.get("model_type") == "hchunk"


def arms_in(run: Path) -> list[Path]:
    """In the run's own order, since each arm is compared with those before it."""
    found = sorted(file.parent for file in run.glob("*/config.json"))
    order = []
    with suppress(HchunkError):  # The results may be missing or damaged, and the models need none.
        order = list(read_json(run / "results.json").get("arms", ())) if found else []
    return sorted(found, key=lambda folder: [*order, folder.name].index(folder.name))


def save_model(folder: Path, model: LanguageModel, origin: Origin | None, *, in_run: bool = False) -> None:
    """The folder holds no local path. A run keeps those beside it."""
    with replacing(folder / WEIGHTS) as scratch:
        save_file(model.network.state_dict(), scratch)
    save_beside_weights(folder, model, origin, in_run=in_run)


def save_beside_weights(folder: Path, model: LanguageModel, origin: Origin | None, *, in_run: bool) -> None:
    for name, text in tokenizer_files(model).items():
        write_text(folder / name, text)
    config = ModelConfig.model_construct(context=model.network.context, arm=model.arm, origin=origin)
    content = with_checksums(folder, without_paths(whole := config.model_dump(exclude={"accepted"})))
    if in_run:
        save_paths(folder, whole | {"checksums": content["checksums"]})
    write_json(folder / CONFIG, content)  # Last, since it marks the folder as complete.


def tokenizer_files(model: LanguageModel) -> dict[str, str]:
    """The text of each, by its name. tokenizer.json always gives the ids that the model reads."""
    if model.arm.tokenizer:
        return {TOKENIZER: model.bpe.to_json()}
    settings = json.dumps(transformers_settings(model.network.context), indent=2) + "\n"
    reference = {REFERENCE: model.subwords.to_json()} if model.subwords else {}
    return {TOKENIZER: with_start_token(BYTES), TOKENIZER_CONFIG: settings} | reference


def subwords_file(config: ModelConfig) -> str:
    """Before format 9, a byte model kept its reference in tokenizer.json."""
    return REFERENCE if REFERENCE in config.checksums else TOKENIZER


def check_is_model(folder: Path) -> None:
    if is_model(folder):
        return
    if arms := [str(file.parent) for file in sorted(folder.glob("*/config.json"))]:
        raise HchunkError(f"{folder}: not a model folder. Name one of its models: {', '.join(arms)}.")
    if (folder / WEIGHTS).exists():
        raise HchunkError(f"{folder / CONFIG}: is missing, so the weights beside it cannot be used.")
    raise HchunkError(f"{folder}: " + ("holds no finished model." if folder.is_dir() else "no such folder."))


def read_model_config(folder: Path) -> ModelConfig:
    check_is_model(folder)
    content = read_plain_json(path := folder / CONFIG)
    if is_convertible(content):
        raise HchunkError(f"{folder}: is in another format. Convert it: hchunk convert {folder} --out DIR")
    config = validate(ModelConfig, with_private_paths(folder, unversioned(content, path)), str(path))
    check(folder, content, [CONFIG])
    return config


def read_origin(folder: Path) -> Origin:
    if (origin := read_model_config(folder).origin) is None:
        raise HchunkError(f"{folder}: was converted, so hchunk does not know how it was trained, or on what.")
    return origin


def corpus_of(folder: Path | None) -> list[Source]:
    """The sources of every split of a model's run. There are none if it was converted, or if its folder is gone."""
    origin = read_model_config(folder).origin if folder and is_model(folder) else None
    return origin.data.all_sources if origin else []


def read_buildable_config(folder: Path) -> ModelConfig:
    """The folder's config, checked to be one that can be built here."""
    config = read_model_config(folder)
    with naming(str(folder / CONFIG)):
        with_options(config.arm)
        if config.arm.layout.open or config.arm.ngram_rows == MATCH or needs_rate(config.arm):
            raise HchunkError("the layout's depth, ngram_rows or the chunker's bytes_per_chunk is not filled in.")
    return config


def read_sizes(folder: Path) -> ModelSize:
    """The sizes of a stored model, without reading its weights."""
    config = read_buildable_config(folder)
    return LanguageModel.build(config.arm, _tokenizer(folder, config), config.context, "meta").sizes()


def _tokenizer(folder: Path, config: ModelConfig) -> Subwords | None:
    if not (config.origin or config.arm.tokenizer or REFERENCE in config.checksums):
        return None
    if (bpe := load_tokenizer(path := folder / subwords_file(config))).loses:
        raise HchunkError(f"{path}: scores through it would be wrong, because {bpe.loses}.")
    return bpe


def check_files(folder: Path) -> tuple[str, ...]:
    """Return the model's files that have an accepted edit. Raise `HchunkError` if one has changed in any other way."""
    return check(folder, read_plain_json(folder / CONFIG))


def is_edited(folder: Path, config: ModelConfig) -> bool:
    """Whether an accepted edit is still in place. The weights are read only if one was ever accepted."""
    return bool(config.accepted and check_files(folder))


def load_model(folder: Path, device: torch.device) -> LanguageModel:
    config = read_buildable_config(folder)
    edited = check_files(folder)
    # Built without memory, so that only the file's own tensors are ever allocated.
    model = LanguageModel.build(config.arm, _tokenizer(folder, config), config.context, "meta")
    return replace(with_weights(model, folder / WEIGHTS, device), folder=folder, edited=edited)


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


def has_stored_weights(model: LanguageModel, folder: Path) -> bool:
    ours, stored = model.network.state_dict(), load_model(folder, torch.device("cpu")).network.state_dict()
    return ours.keys() == stored.keys() and all(torch.equal(ours[name].cpu(), stored[name]) for name in ours)
