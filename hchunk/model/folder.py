"""A model folder: config.json, model.safetensors and tokenizer.json. Loading one never runs code from it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from hchunk.config import ArmConfig, Context, Section
from hchunk.config.arm import MATCH
from hchunk.config.loading import validate
from hchunk.errors import HchunkError, naming
from hchunk.files import read_json, replacing, write_json, write_text
from hchunk.model.chunkers import needs_rate
from hchunk.model.embedding import Embedding
from hchunk.model.network import Network
from hchunk.model.origin import Origin
from hchunk.model.parts import with_options
from hchunk.model.sequences import pack
from hchunk.results import Result
from hchunk.tokenizers import Bytes, Ids, Subwords, Tokenizer, load_tokenizer


class ModelConfig(Section):
    context: Context
    arm: ArmConfig
    origin: Origin


class Sizes(Result):
    layout: str
    vocab_size: int
    parameters: int
    embedding_parameters: int
    main_parameters: int | None = None  # of the innermost stack; absent in results of earlier releases
    earlier_flops: int | None = None


@dataclass(frozen=True)
class LanguageModel:
    """A network with its tokenizers: all that it takes to score text and find its boundaries."""

    arm: ArmConfig
    network: Network
    bpe: Subwords  # A token model reads through it. A byte model keeps it to compare boundaries with.
    folder: Path | None = None  # where it was loaded from

    @classmethod
    def build(cls, arm: ArmConfig, bpe: Subwords, context: int, device: torch.device | str) -> "LanguageModel":
        """In evaluation mode. On the meta device it has no weights, and draws no random numbers."""
        with torch.device(device), torch.random.fork_rng(devices=[], enabled=device == "meta"):
            return cls(arm, Network(arm, bpe if arm.tokenizer else BYTES, context).eval(), bpe)

    @property
    def tokenizer(self) -> Tokenizer:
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

    def sizes(self) -> Sizes:
        main = [self.network.stage, *(stage.inner for stage in self.network.stages())][-1]
        return Sizes(
            layout=str(self.arm.layout),
            vocab_size=self.tokenizer.vocab_size,
            parameters=sum(weight.numel() for weight in self.network.parameters()),
            embedding_parameters=sum(weight.numel() for module in self.embeddings for weight in module.parameters()),
            main_parameters=sum(weight.numel() for weight in main.parameters()),
            earlier_flops=self.earlier_flops,
        )

    @property
    def earlier_flops(self) -> int | None:
        """What the model that this one started from had cost."""
        return self.arm.start_from.flops if self.arm.start_from else None


BYTES = Bytes()


def is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def arms_in(run: Path) -> list[Path]:
    """In the run's own order, since each arm is compared with those before it."""
    found = sorted(file.parent for file in run.glob("*/config.json"))
    order = list(read_json(run / "results.json").get("arms", ())) if found and (run / "results.json").is_file() else []
    return sorted(found, key=lambda folder: [*order, folder.name].index(folder.name))


def save_model(folder: Path, model: LanguageModel, origin: Origin) -> None:
    with replacing(folder / "model.safetensors") as scratch:
        save_file(model.network.state_dict(), scratch)
    write_text(folder / "tokenizer.json", model.bpe.to_json())
    # Written last, since it marks the folder as complete.
    config = ModelConfig.model_construct(context=model.network.context, arm=model.arm, origin=origin)
    write_json(folder / "config.json", config.model_dump())


def read_model_config(folder: Path) -> ModelConfig:
    if not is_model(folder):
        if arms := [str(file.parent) for file in sorted(folder.glob("*/config.json"))]:
            raise HchunkError(f"{folder}: not a model folder. Name one of its models: {', '.join(arms)}.")
        raise HchunkError(f"{folder}: " + ("holds no finished model." if folder.is_dir() else "no such folder."))
    path = folder / "config.json"
    return validate(ModelConfig, read_json(path), str(path))


def read_buildable_config(folder: Path) -> ModelConfig:
    """The folder's config, checked to be one that can be built here."""
    config = read_model_config(folder)
    with naming(str(folder / "config.json")):
        with_options(config.arm)
        if config.arm.layout.open or config.arm.ngram_rows == MATCH or needs_rate(config.arm):
            raise HchunkError("the layout's depth, ngram_rows or the chunker's bytes_per_chunk is not filled in.")
    return config


def read_sizes(folder: Path) -> Sizes:
    """The sizes of a stored model, without reading its weights."""
    config = read_buildable_config(folder)
    return LanguageModel.build(config.arm, load_tokenizer(folder / "tokenizer.json"), config.context, "meta").sizes()


def load_model(folder: Path, device: torch.device) -> LanguageModel:
    config, path = read_buildable_config(folder), folder / "model.safetensors"
    bpe = load_tokenizer(folder / "tokenizer.json")
    if bpe.loses:
        raise HchunkError(f"{folder / 'tokenizer.json'}: scores through it would be wrong, because {bpe.loses}.")
    # Built without memory, so that only the file's own tensors are ever allocated.
    model = LanguageModel.build(config.arm, bpe, config.context, "meta")
    try:
        types = {name: tensor.dtype for name, tensor in model.network.state_dict().items()}
        weights = load_file(path)
        for name in weights.keys() & types.keys():  # A user may have stored them in half precision.
            weights[name] = weights[name].to(types[name]) if weights[name].is_floating_point() else weights[name]
        model.network.load_state_dict(weights, assign=True)
    except (OSError, SafetensorError) as error:
        raise HchunkError(f"{path}: cannot be read ({error}).") from error
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise HchunkError(f"{path}: does not fit config.json and tokenizer.json ({cause}).") from error
    model.network.to(device)
    return replace(model, folder=folder)
