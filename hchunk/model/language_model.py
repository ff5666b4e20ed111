"""`LanguageModel`: a network together with its config and its tokenizer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hchunk.config import ArmConfig
from hchunk.errors import HchunkError
from hchunk.model.embedding import Embedding, most_informative
from hchunk.model.fused import FusedNetwork
from hchunk.model.groups import most_frequent
from hchunk.model.network import Network
from hchunk.model.output_table import OutputTable, most_uncertain
from hchunk.model.sequences import pack
from hchunk.model.stage import MAIN
from hchunk.support.results import Result
from hchunk.tokenizers import Bytes, Codec, Ids, Subwords

BYTES = Bytes()


class ModelSize(Result):
    layout: str
    vocab_size: int
    parameters: int
    embedding_parameters: int
    main_parameters: int | None = None  # of the innermost stack
    earlier_flops: int | None = None


class Level(NamedTuple):
    stacks: str
    width: int
    parameters: int  # less those of the levels inside it


class Ranking(NamedTuple):
    """How a part of a model ranks what it may hold, such as n-grams, from a sample of the training text."""

    function: Callable[[Sequence[Ids], Sequence[int], int], Ids]
    orders: list[int]
    wanted: int

    def of(self, windows: Sequence[Ids]) -> Ids:
        return self.function(windows, self.orders, self.wanted)


class Prediction(NamedTuple):
    """What a model makes of a batch of windows, which has T units in all."""

    nats: Tensor  # [T]
    levels: list[Ids]  # the sequences' lengths at each level
    # Given some rows, each with other units, it returns the nats that those units would have cost there, end to end.
    nats_of: Callable[[dict[int, Ids]], NDArray[np.float64]]


@dataclass(frozen=True)
class LanguageModel:
    """A network with its tokenizers: all that it takes to score text and find its boundaries."""

    arm: ArmConfig
    network: Network
    # A token model's tokenizer. A byte model keeps one only to compare boundaries with, unless it was converted.
    subwords: Subwords | None
    alphabet: Codec = BYTES  # what an arm without a tokenizer reads
    folder: Path | None = None  # where it was loaded from
    edited: tuple[str, ...] = ()  # the files there that have an accepted edit
    fused: FusedNetwork | None = None  # set for the length of one job, by `with_kernels` in evaluation/scoring.py

    @classmethod
    def build(
        cls, arm: ArmConfig, bpe: Subwords | None, context: int, device: torch.device | str, alphabet: Codec = BYTES
    ) -> "LanguageModel":
        """Make an untrained model, in evaluation mode. On the meta device it has no weights and draws no randomness."""
        tokenizer = bpe if arm.tokenizer and bpe else alphabet
        with torch.device(device), torch.random.fork_rng(devices=[], enabled=device == "meta"):
            network = Network(arm, tokenizer.vocab_size, context, tokenizer.most_tokens(context))
        return cls(arm, network.eval(), bpe, alphabet)

    def rebuilt(self, device: torch.device | str, arm: ArmConfig | None = None) -> "LanguageModel":
        """Make an untrained model that reads the same units, with another `arm` if one is given."""
        return self.build(arm or self.arm, self.subwords, self.network.context, device, self.alphabet)

    @property
    def bpe(self) -> Subwords:
        if self.subwords is None:
            raise HchunkError(f"{self.folder}: was converted, so it has no BPE to compare with. Name a tokenizer.")
        return self.subwords

    @property
    def tokenizer(self) -> Codec:
        return self.bpe if self.arm.tokenizer else self.alphabet

    @property
    def device(self) -> torch.device:
        return self.network.head.weight.device

    def costs(self, batch: list[Ids]) -> tuple[Tensor, list[Ids]]:
        """Return each unit's cost in nats, and the sequences' lengths at each level."""
        return self.predict(batch)[:2]

    def predict(self, batch: list[Ids]) -> Prediction:
        """Predict each unit of each window from those before it."""
        ids, targets = pack(batch).to(self.device), torch.from_numpy(np.concatenate(batch)).to(self.device)
        if self.fused is None or max(map(len, batch)) > self.fused.longest:
            output = self.network(ids)
            log_p = output.logits.float().log_softmax(1)
            return Prediction(F.nll_loss(log_p, targets, reduction="none"), output.levels, partial(_nats_of, log_p))
        found = self.fused.score(ids, targets.long())
        return Prediction(found.nats, found.levels, partial(self.fused.nats_of, found, targets))

    def log_probabilities(self, batch: list[Ids]) -> Iterable[Tensor]:
        """Return the whole prediction at each position of each window, [T, vocabulary]."""
        ids = pack(batch).to(self.device)
        if self.fused is None or max(map(len, batch)) > self.fused.longest:
            logits = self.network(ids).logits
        else:
            found = self.fused.score(ids, torch.zeros_like(ids))
            assert found.x is not None
            logits = self.network.logits(found.x, found.hints)
        return (own.float().log_softmax(1) for own in logits.split_with_sizes(list(map(len, batch))))

    def start_probabilities(self, batch: list[Ids]) -> list[Tensor]:
        """Return each stage's probability of a start at each position that it sees, a window's last unit included."""
        ids = pack(batch, read_last=True).to(self.device)
        if self.fused is None or max(map(len, batch)) >= self.fused.longest:
            return [chunks.p for chunks in self.network.route(ids)]
        return self.fused.route(ids).p

    @property
    def embeddings(self) -> list[Embedding]:
        """The network's embedding, and that of an entropy chunker. Their tables have the same n-grams."""
        return [module for module in self.network.modules() if isinstance(module, Embedding)]

    @property
    def tables(self) -> list[Embedding | OutputTable]:
        return [*self.embeddings, *filter(None, [self.network.output_table])]

    def selections(self) -> list[tuple[Ranking, Callable[[Ids], None]]]:
        """List what the parts take from the training text before the first step, each with the method that takes it."""
        table, groups = self.network.output_table, self.network.groups
        found: list[tuple[Ranking, Callable[[Ids], None]]] = [
            (Ranking(most_informative, own.orders, own.entries), own.select)
            for own in self.embeddings
            if self.arm.selects_ngrams
        ]
        if table:
            found.append((Ranking(most_uncertain, table.orders, len(table.keys)), table.select))
        if groups:
            ranking = Ranking(most_frequent, [], len(groups.order))
            found.append((ranking, partial(groups.select, pieces=self.tokenizer.pieces)))
        return found

    def select(self, windows: Sequence[Ids]) -> None:
        """Make every selection from these windows."""
        for ranking, take in self.selections():
            take(ranking.of(windows))

    def levels(self) -> list[Level]:
        """Describe each level, outermost first. The embedding and the head belong to the outermost."""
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
        parts = self.network.parameters_by_part()
        return ModelSize(
            layout=str(self.arm.layout),
            vocab_size=self.tokenizer.vocab_size,
            parameters=parts.total(),
            embedding_parameters=sum(map(_parameters, self.tables)),
            main_parameters=parts[MAIN],
            earlier_flops=self.earlier_flops,
        )

    @property
    def earlier_flops(self) -> int | None:
        """The FLOPs that were spent on the model that this one started from."""
        return self.arm.start_from.flops if self.arm.start_from else None


def _nats_of(log_p: Tensor, others: dict[int, Ids]) -> NDArray[np.float64]:
    rows, units = np.repeat(list(others), list(map(len, others.values()))), np.concatenate(list(others.values()))
    return -log_p[torch.from_numpy(rows), torch.from_numpy(units)].cpu().double().numpy()


def _parameters(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
