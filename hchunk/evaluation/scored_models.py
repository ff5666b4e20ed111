"""Scores several models on the same windows, with one model in memory at a time."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from hchunk.data.arrays import Ints
from hchunk.data.windows import Windows
from hchunk.evaluation.attribution import Attribution, AttributionRequest, attribute
from hchunk.evaluation.cached_scores import cached_scores
from hchunk.evaluation.intervals import Estimates, clusters
from hchunk.evaluation.pools import Pool, find_pools
from hchunk.evaluation.scoring import Scorer, Tally, tally
from hchunk.evaluation.warnings import UNMATCHED, about_aids, about_budget, about_router, about_training
from hchunk.model.folder import LanguageModel, Sizes, has_stored_weights, load_model, read_model_config
from hchunk.model.origin import Origin

log = logging.getLogger("hchunk")


class Pretrained(Protocol):
    """A model that hchunk did not train."""

    @property
    def name(self) -> str: ...

    @property
    def known(self) -> int:
        """The number of tokens in its vocabulary."""

    def load(self, device: torch.device) -> Scorer: ...

    def warnings(self, tally: Tally) -> Iterator[str]: ...


@dataclass(frozen=True)
class ScoredModels:
    """Each model's loss on each window. Pretrained and converted models have no origin and no pool."""

    windows: Windows
    tallies: dict[str, Tally]
    attributions: dict[str, Attribution]  # empty without `--by`
    folders: dict[str, Path]
    origins: dict[str, Origin]
    sizes: dict[str, Sizes]
    token_models: dict[str, str]  # of those that hchunk trained, each with its tokenizer's kind
    vocabularies: dict[str, int]  # the number of tokens, for each model that reads them
    pools: dict[str, Pool]
    warnings: list[str]  # about the models, whatever the text

    def estimates(self, which: Ints) -> Estimates:
        """The scores on the windows whose numbers are in `which`."""
        bits = {name: tally.bits[which] for name, tally in self.tallies.items()}
        return Estimates(bits, self.windows.sizes[which], clusters(self.windows, which), self.pools)

    def models_of(self, name: str) -> list[str]:
        """A pool's models, or else the one model of that name."""
        return self.pools[name].members if name in self.pools else [name]


def score_models(
    folders: dict[str, Path],
    windows: Windows,
    device: torch.device,
    precision: str = "float32",
    pretrained: Sequence[Pretrained] = (),
    request: AttributionRequest | None = None,
    loaded: Mapping[str, LanguageModel] = {},
) -> ScoredModels:
    """Score the models in `folders`, and the `pretrained` ones. With a `request`, also attribute their losses.

    A model that is `loaded` is scored as it is now. If that is not as its folder has it, it counts as converted.
    """
    configs = {name: read_model_config(folder) for name, folder in folders.items()}
    changed = {name for name, model in loaded.items() if not has_stored_weights(model, folders[name])}
    origins = {name: config.origin for name, config in configs.items() if config.origin and name not in changed}
    pools = find_pools({name: folders[name] for name in origins})
    attributions: dict[str, Attribution] = {}

    def score(name: str, model: Scorer) -> Tally:
        if request is None:
            return tally(model, _with_progress(name, windows), precision)
        attributions[name] = attribute(name, model, windows, _with_progress(name, windows), request, precision)
        return attributions[name].tally

    # These go first, since a text can hold a byte that one of them has no token for.
    pretrained_tallies = {model.name: score(model.name, model.load(device)) for model in pretrained}
    tallies, sizes, token_models, warnings = {}, {}, {}, []
    vocabularies = {model.name: model.known for model in pretrained}
    for name, folder in folders.items():
        model, reusable = loaded.get(name) or load_model(folder, device), precision == "float32" and request is None
        cached = cached_scores(folder, windows) if reusable and name not in loaded else None
        tallies[name], sizes[name] = cached or score(name, model), model.sizes()
        if tokenizer := model.arm.tokenizer:
            token_models[name], vocabularies[name] = tokenizer.source or tokenizer.kind, model.tokenizer.vocab_size
        cause = "its weights have changed since it was loaded, so " * (name in changed)
        warnings += [f"{name}: {cause}{warning}" for warning in _about(model, origins.get(name), tallies[name])]
    warnings += about_aids({name: configs[pool.first].arm for name, pool in pools.items()})
    for other in pretrained:
        warnings += [f"{other.name}: {warning}" for warning in other.warnings(pretrained_tallies[other.name])]
    tallies |= pretrained_tallies
    return ScoredModels(
        windows, tallies, attributions, folders, origins, sizes, token_models, vocabularies, pools, warnings
    )


def _about(model: LanguageModel, origin: Origin | None, tally: Tally) -> Iterator[str]:
    if model.edited:
        yield f"this is not the model that was saved, since an edit of {' and '.join(model.edited)} was accepted."
    if origin is None:
        yield f"{UNMATCHED}."
        return
    yield from about_router(model.arm, tally)
    yield from about_training(model, origin.epochs, origin.steps)
    yield from about_budget(origin)


def _with_progress(name: str, windows: Windows) -> Iterator[bytes]:
    for done, window in enumerate(windows, 1):
        yield window
        if done % 64 == 0 or done == len(windows):
            progress = {"task": f"scoring {name}", "done": done / len(windows)}
            log.info("%d of %d windows", done, len(windows), extra=progress)
