"""The plan of one arm: its model, its text and its batches. runs/planning.py works it out from a config."""

import logging
from bisect import bisect
from collections.abc import Generator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np

from hchunk.config import ArmConfig, RunConfig, TrainingConfig
from hchunk.config.layout import Layout, blocks
from hchunk.data.cache import Metadata
from hchunk.data.corpus.corpus import Corpus
from hchunk.data.corpus.token_ids import CachedIds, Encoded, Pause, as_bytes, with_dropout
from hchunk.model.devices import seeded
from hchunk.model.language_model import LanguageModel, Ranking
from hchunk.model.plugins.parts import plugins_of
from hchunk.model.storage.transfer import start_from
from hchunk.support.workers import batched
from hchunk.tokenizers import Ids
from hchunk.tokenizers.dropout import Sampler

log = logging.getLogger("hchunk")

# The bytes that a table's n-grams are selected on, and the FLOPs from which each larger sample is taken. The sample
# depends on the first budget alone, so that every arm reads the same one.
SELECTION_BYTES, LARGER_SELECTION_FROM = (3_000_000, 6_000_000, 12_000_000), (1e14, 1e15)
MIN_RANKED = 50_000  # At least this many n-grams are cached, so that a study's tables of all sizes share them.


@dataclass(frozen=True)
class ArmPlan:
    """Everything that training one arm needs."""

    name: str
    model: LanguageModel  # with no weights
    run: RunConfig
    corpus: Corpus
    flops_per_byte: float  # if every chunker meets its target
    bytes_per_unit: float

    @property
    def settings(self) -> TrainingConfig:
        return self.run.training_of(self.model.arm)

    @property
    def bytes_expected(self) -> float:
        return self.run.flops / self.flops_per_byte

    @property
    def batch_bytes(self) -> int:
        return self.settings.batch_size * self.run.context

    @property
    def length(self) -> tuple[int, float]:
        """The steps to expect, and the epochs over the source that is read most often."""
        return round(self.bytes_expected / self.batch_bytes), max(self.corpus.train.epochs(self.bytes_expected))

    @cached_property
    def has_plugins(self) -> bool:
        return bool(plugins_of(self.model.arm))

    @cached_property
    def curve(self) -> list[bytes]:
        """The validation windows that the curve is scored on. They are the same for every arm."""
        return self.corpus.unseen["validation"].windows.sample(max(self.run.curve.max_bytes, self.run.context))

    @property
    def selection_bytes(self) -> int:
        """The training text that the model's selections are made from. It is 0 if the model makes none."""
        size = SELECTION_BYTES[bisect(LARGER_SELECTION_FROM, self.run.first_budget)]
        return min(size, self.corpus.train.total_bytes) if self.model.selections() else 0

    def initial_model(self, max_selection_bytes: int = SELECTION_BYTES[-1]) -> LanguageModel:
        """Build the untrained model on the CPU, so that a seed gives the same weights on every device."""
        with seeded(self.run.seed):
            model = self.model.rebuilt("cpu")
        for (_, take), ranked in zip(model.selections(), self._rankings(max_selection_bytes), strict=True):
            take(ranked)
        start_from(model)
        return model

    def prepare(self) -> None:
        """Fill the cache with the ids that the arm is expected to read, and with its tables' n-grams."""
        if self.model.arm.tokenizer:
            self.ids.prepare()
        self._rankings(self.selection_bytes)

    def _rankings(self, max_bytes: int) -> list[Ids]:
        """Return the ranking for each of the model's selections. They do not depend on the seed."""
        model, train, size = self.model, self.corpus.train, min(self.selection_bytes, max_bytes)

        @cache
        def sample() -> list[Ids]:
            log.info("Selecting the n-grams of %s", self.name)
            return model.tokenizer.encode(train.sample(size))

        def build(ranking: Ranking, folder: Path) -> Metadata:
            np.save(folder / "ranked.npy", ranking.of(sample()))
            return {}

        def ranked(ranking: Ranking) -> Ids:
            function, orders, wanted = ranking = ranking._replace(wanted=max(ranking.wanted, MIN_RANKED))
            inputs = [train.identity, size, model.tokenizer.identity, orders, wanted]
            entry = self.corpus.cache.get("ngrams", [*inputs, function.__name__], partial(build, ranking))
            return np.asarray(np.load(entry.folder / "ranked.npy"))

        return [ranked(ranking) for ranking, _ in model.selections()]

    def windows(self, skip: int = 0, ahead: int = 0, pause: Pause = nullcontext) -> Generator[Encoded, None, None]:
        """Yield the training windows without end, encoded for this arm. The arguments are `CachedIds.stream`'s."""
        if not (tokenizer := self.model.arm.tokenizer):
            spell = self.model.alphabet.spell
            for window in as_bytes(self.corpus.train, self.run.seed, skip):
                yield Encoded(window.size, *spell([window.ids.tobytes()])) if self.model.arm.characters else window
            return
        with closing(self.ids.stream(skip, ahead, pause)) as stream:
            if tokenizer.dropout:
                yield from with_dropout(stream, Sampler(self.model.bpe, tokenizer.dropout), self.run.seed, skip)
            else:
                yield from stream

    def batches(
        self, skip: int = 0, size: int | None = None, *, ahead: int = 0, pause: Pause = nullcontext
    ) -> Generator[list[Encoded], None, None]:
        """Yield what `windows` does, in batches of up to `size` bytes, which defaults to a step's."""
        with closing(self.windows(skip, ahead, pause)) as windows:
            yield from batched(windows, size or self.batch_bytes, lambda window: window.size)

    def first_batch(self, size: int | None = None) -> list[Encoded]:
        with closing(self.batches(0, size)) as batches:
            return next(batches)

    @cached_property
    def ids(self) -> CachedIds:
        """The token ids of a token arm's training windows."""
        marked = bool(self.model.arm.tokenizer and self.model.arm.tokenizer.dropout)
        train, cache = self.corpus.train, self.corpus.cache
        return CachedIds(train, self.model.bpe, self.run.seed, self.bytes_expected, cache, marked=marked)


def shallowest(arm: ArmConfig) -> ArmConfig:
    """Return the arm with one block of each kind in each stack, and with no `start_from`, which would no longer fit."""
    stacks = ("".join(f"{letter}1" for letter in dict.fromkeys(blocks(stack))) for stack in arm.layout.stacks)
    return arm.model_copy(update={"layout": Layout(tuple(stacks)), "start_from": None})
