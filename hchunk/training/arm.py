"""All that it takes to train one arm. runs/planning.py works it out from a config."""

import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hchunk.config import RunConfig, TrainingConfig
from hchunk.data.cache import Facts
from hchunk.data.corpus import Corpus
from hchunk.data.encoding import CachedIds, Encoded, as_bytes, with_dropout
from hchunk.data.windows import batched
from hchunk.model.devices import seeded
from hchunk.model.folder import LanguageModel
from hchunk.model.ngrams import most_informative
from hchunk.model.parts import plugins_of
from hchunk.model.transfer import start_from
from hchunk.tokenizers import Ids
from hchunk.tokenizers.dropout import Sampler

log = logging.getLogger("hchunk")

# The text that a table's n-grams are selected on grows with the table, within these bounds.
BYTES_AN_ENTRY, MIN_SAMPLE_BYTES, MAX_SAMPLE_BYTES = 100, 3_000_000, 16_000_000


@dataclass(frozen=True)
class ArmPlan:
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

    @cached_property
    def has_plugins(self) -> bool:
        return bool(plugins_of(self.model.arm))

    @cached_property
    def curve(self) -> list[bytes]:
        """The validation windows that the curve is scored on. They are the same for every arm."""
        return self.corpus.validation.sample(max(self.run.curve.max_bytes, self.run.context))

    def initial_model(self) -> LanguageModel:
        """It is drawn on the CPU, so that a seed gives the same start on every device and in every process."""
        with seeded(self.run.seed):
            model = LanguageModel.build(self.model.arm, self.model.bpe, self.run.context, "cpu")
        if model.arm.selects_ngrams:
            model.select_ngrams(self.selected_ngrams)
        start_from(model)
        return model

    @cached_property
    def selected_ngrams(self) -> Ids:
        """A selected table's n-grams. Like a tokenizer, they come from the training split, whatever the seed."""
        model, train, table = self.model, self.corpus.train, self.model.network.embedding
        size = min(max(MIN_SAMPLE_BYTES, BYTES_AN_ENTRY * table.entries), MAX_SAMPLE_BYTES)

        def build(folder: Path) -> Facts:
            log.info("Selecting the n-grams of %s", self.name)
            sample = model.tokenizer.encode(train.sample(size))
            np.save(folder / "keys.npy", most_informative(sample, table.orders, table.entries))
            return {}

        inputs = [train.identity, model.arm.tokenizer and model.bpe.to_json(), table.orders, table.entries]
        keys: Ids = np.load(self.corpus.cache.get("ngrams", inputs, build).folder / "keys.npy")
        return keys

    def windows(self, skip: int = 0) -> Generator[Encoded, None, None]:
        """The training windows as this arm reads them, less the first `skip`, without end."""
        if not (tokenizer := self.model.arm.tokenizer):
            yield from as_bytes(self.corpus.train, self.run.seed, skip)
        elif tokenizer.dropout:
            yield from with_dropout(self._ids, Sampler(self.model.bpe, tokenizer.dropout), skip)
        else:
            yield from self._ids.stream(skip)

    def batches(self, skip: int = 0, size: int | None = None) -> Generator[list[Encoded], None, None]:
        """Those windows, a step's at a time, or else up to `size` bytes."""
        with closing(self.windows(skip)) as windows:
            yield from batched(windows, size or self.batch_bytes, lambda window: window.size)

    def first_batch(self, size: int | None = None) -> list[Encoded]:
        with closing(self.batches(0, size)) as batches:
            return next(batches)

    @cached_property
    def _ids(self) -> CachedIds:
        marked = bool(self.model.arm.tokenizer and self.model.arm.tokenizer.dropout)
        train, cache = self.corpus.train, self.corpus.cache
        return CachedIds(train, self.model.bpe, self.run.seed, self.bytes_expected, cache, marked=marked)
