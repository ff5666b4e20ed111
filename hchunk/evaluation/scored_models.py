"""Scores several models on the same windows, with one model in memory at a time.

A sweep's scores on the validation split are cached, so that each of its models is scored only once.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from hchunk.config import ArmConfig
from hchunk.data.cache import Cache, Metadata
from hchunk.data.corpus.table import Ints
from hchunk.data.corpus.windows import Windows
from hchunk.evaluation.attribution import Attribution, AttributionRequest, attribute
from hchunk.evaluation.fairness import UNMATCHED, ArmTraining, kind_of, model_cause
from hchunk.evaluation.intervals import Estimates, clusters
from hchunk.evaluation.noncanonical import NoncanonicalLosses, Sample
from hchunk.evaluation.pools import Pool, find_pools
from hchunk.evaluation.scoring import Scorer, Tally, tally
from hchunk.evaluation.warnings import about_model, about_router
from hchunk.model.language_model import LanguageModel, ModelSize
from hchunk.model.storage.folder import ModelFolder, Origin
from hchunk.support.files import FORMAT_VERSION

log = logging.getLogger("hchunk")

TOKENIZERS = {"bpe": "BPE", "unigram": "Unigram", "superbpe": "SuperBPE", "wordpiece": "WordPiece", "source": "your"}


class ExternalModel(Protocol):
    """A pretrained model from another library, before it is loaded."""

    @property
    def name(self) -> str: ...

    @property
    def known(self) -> int:
        """The number of tokens in its vocabulary."""

    def load(self, device: torch.device) -> Scorer: ...

    def warnings(self, tally: Tally) -> Iterator[str]: ...


@dataclass(frozen=True)
class ScoredModels:
    """Each model's loss on each window, and what a verdict needs to know about the models. Dicts are by name.

    Pretrained and converted models have no origin, and are in no pool.
    """

    windows: Windows
    tallies: dict[str, Tally]
    attributions: dict[str, Attribution]  # empty without `--by`
    folders: dict[str, Path]
    origins: dict[str, Origin]
    sizes: dict[str, ModelSize]
    token_models: dict[str, str]  # the tokenizer's kind or source, for each of hchunk's models that has one
    vocabularies: dict[str, int]  # the number of tokens, for each model that reads them
    pools: dict[str, Pool]
    units: dict[str, str]  # as in `ArmScore`
    trainings: dict[str, ArmTraining]  # for each model that has an origin
    causes: dict[str, str]  # for each model that no verdict can rest on, the reason
    warnings: list[str]  # about single models
    noncanonical: NoncanonicalLosses | None  # None if no byte model's lead is to be decided

    @property
    def entries(self) -> list[str]:
        """The names that a verdict ranks: the pools, and the models that are in none."""
        pooled = {model for pool in self.pools.values() for model in pool.all_models}
        return [*self.pools, *(model for model in self.tallies if model not in pooled)]

    def estimates(self, which: Ints) -> Estimates:
        """Return the scores and intervals on the windows whose numbers are in `which`."""
        bits = {name: tally.bits[which] for name, tally in self.tallies.items()}
        sizes = self.windows.sizes[which]
        share = sizes.sum() / self.windows.total_bytes
        losses = partial(self.noncanonical.on, which) if self.noncanonical else None
        return Estimates(bits, sizes, clusters(self.windows, which), self.pools, share, losses)

    def models_of(self, name: str) -> list[str]:
        """Return a pool's models, or else the one model of that name."""
        return self.pools[name].members if name in self.pools else [name]


def score_models(
    folders: dict[str, Path],
    windows: Windows,
    device: torch.device,
    precision: str = "float32",
    pretrained: Sequence[ExternalModel] = (),
    request: AttributionRequest | None = None,
    loaded: Mapping[str, LanguageModel] = {},
    known: Mapping[str, Tally] = {},
) -> ScoredModels:
    """Score the models in `folders`, and the `pretrained` ones. With a `request`, also divide their losses.

    A model in `loaded` is scored with the weights that it has now. If they differ from its folder's, its origin no
    longer counts. `known` has the tallies of models that were already scored on these windows.
    """
    configs = {name: ModelFolder(folder).config() for name, folder in folders.items()}
    changed = {name for name, model in loaded.items() if not ModelFolder(folders[name]).holds_weights_of(model)}
    origins = {name: config.origin for name, config in configs.items() if config.origin and name not in changed}
    pools = find_pools({name: folders[name] for name in origins})
    attributions: dict[str, Attribution] = {}

    def score(name: str, model: Scorer) -> Tally:
        if request is None:
            return tally(model, _with_progress(name, windows), precision)
        attributions[name] = attribute(name, model, windows, _with_progress(name, windows), request, precision)
        return attributions[name].tally

    def load(name: str) -> LanguageModel:
        return loaded.get(name) or ModelFolder(folders[name]).load(device)

    # Pretrained models go first, so that one with no token for some byte of the text fails early.
    pretrained_tallies = {model.name: score(model.name, model.load(device)) for model in pretrained}
    tallies, sizes, token_models, trainings, warnings = {}, {}, {}, {}, []
    vocabularies = {model.name: model.known for model in pretrained}
    units = {model.name: "its own tokens" for model in pretrained}
    causes = {model.name: f"{model.name} was trained elsewhere, so {UNMATCHED}" for model in pretrained}
    for name, folder in folders.items():
        model = load(name)
        may_reuse = precision == "float32" and request is None and name not in loaded
        cached = known.get(name) or (_cached_tally(ModelFolder(folder), windows) if may_reuse else None)
        tallies[name], sizes[name], units[name] = cached or score(name, model), model.sizes(), _units_of(model.arm)
        if tokenizer := model.arm.tokenizer:
            token_models[name], vocabularies[name] = tokenizer.source or tokenizer.kind, model.tokenizer.vocab_size
        if cause := model_cause(name, model, tallies[name], has_origin=name in origins, has_changed=name in changed):
            causes[name] = cause
        if origin := origins.get(name):
            spent = origin.budget, origin.flops, origin.steps, origin.epochs
            text = model.network.context, origin.train_hash, origin.data
            trainings[name] = ArmTraining(model.arm, sizes[name].parameters, *spent, *text, origin.validation_rise)
            warnings += [f"{name}: {text}" for text in (*about_router(model.arm, tallies[name]), *about_model(model))]
    for other in pretrained:
        warnings += [f"{other.name}: {warning}" for warning in other.warnings(pretrained_tallies[other.name])]
    tallies |= pretrained_tallies
    described = origins, sizes, token_models, vocabularies, pools, units, trainings, causes
    noncanonical = NoncanonicalLosses(Sample.of(windows), load, precision)
    return ScoredModels(windows, tallies, attributions, folders, *described, warnings, noncanonical)


def _units_of(arm: ArmConfig) -> str:
    """Name the units that the arm's main network reads."""
    if not (tokenizer := arm.tokenizer):
        return f"{arm.chunker.kind} chunks" if arm.chunker else "bytes"
    return f"{TOKENIZERS.get(kind := kind_of(tokenizer), kind)} tokens"


def _with_progress(name: str, windows: Windows) -> Iterator[bytes]:
    for done, window in enumerate(windows, 1):
        yield window
        if done % 64 == 0 or done == len(windows):
            progress = {"task": f"scoring {name}", "done": done / len(windows)}
            log.info("%d of %d windows", done, len(windows), extra=progress)


def validation_tally(model: ModelFolder, windows: Windows, device: torch.device) -> Tally:
    """Score a model in float32, or read its scores from the cache."""

    def build(folder: Path) -> Metadata:
        log.info("Scoring %s on the validation split", "/".join(model.path.resolve().parts[-2:]))
        found = tally(model.load(device), windows)
        np.savez(folder / "scores.npz", bits=found.bits, units=found.units, positions=found.positions)
        return {}

    return _read_tally(Cache.shared().get("scores", _cache_key(model, windows), build).folder, windows)


def _cached_tally(model: ModelFolder, windows: Windows) -> Tally | None:
    entry = Cache.shared().find("scores", _cache_key(model, windows))
    return _read_tally(entry.folder, windows) if entry else None


def _cache_key(model: ModelFolder, windows: Windows) -> list[object]:
    return [model.checksums(), windows.hash, windows.context, FORMAT_VERSION]


def _read_tally(folder: Path, windows: Windows) -> Tally:
    with np.load(folder / "scores.npz") as scores:
        return Tally(scores["bits"], windows.total_bytes, scores["positions"].tolist(), scores["units"])
