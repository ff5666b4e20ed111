"""Charges a token model for the event that a byte model pays for: that the text starts with a window's bytes.

A window's own tokens also say that a token ends with it. That costs a 3-mer model 24 bits on a read of 151 bases,
since it has hardly ever seen a token of one base. So the probability of a window is summed over the ways to cover its
end: the window's own tokens up to some edge, and then any one token that begins with the bytes that are left.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hchunk.evaluation.score import Floats
from hchunk.model.folder import LanguageModel
from hchunk.model.sequences import pack
from hchunk.tokenizers import Ids, Tokenizer


@dataclass(frozen=True)
class OpenEnded:
    """A token model, as a `Scorer` whose windows may end inside a token."""

    model: LanguageModel

    @property
    def tokenizer(self) -> Tokenizer:
        return self.model.tokenizer

    @property
    def device(self) -> torch.device:
        return self.model.device

    def costs(self, batch: list[Ids]) -> tuple[Tensor, list[Ids]]:
        """The tokens that could be covered share the gain in proportion to their costs, so none falls below zero."""
        output = self.model.network(pack(batch).to(self.device))
        log_p, targets = output.logits.float().log_softmax(1), np.concatenate(batch)
        nats = -_gathered(log_p, np.arange(len(targets)), targets)
        ends = np.cumsum([len(ids) for ids in batch]).tolist()
        ways = [dict(_ways(self.tokenizer, ids, end)) for ids, end in zip(batch, ends, strict=True)]
        rows, tokens = [row for own in ways for row in own], [tokens for own in ways for tokens in own.values()]
        counts = np.array(list(map(len, tokens)))
        last_tokens = _gathered(log_p, np.repeat(rows, counts), np.concatenate(tokens))
        covered = dict(zip(rows, np.logaddexp.reduceat(last_tokens, counts.cumsum() - counts), strict=True))
        for own, end in zip(ways, ends, strict=True):
            first = min(own)
            total = -np.logaddexp.reduce([covered[row] - nats[first:row].sum() for row in own])
            nats[first:end] *= max(total, 0) / (nats[first:end].sum() or 1)
        return torch.from_numpy(nats), output.levels


def _ways(tokenizer: Tokenizer, ids: Ids, end: int) -> Iterator[tuple[int, Ids]]:
    """Each row at which one token can cover the rest of a window, with those tokens. Its rows stop at `end`."""
    rest = b""
    for back, token in enumerate(ids[::-1], 1):
        if len(rest := tokenizer.pieces[token] + rest) > tokenizer.longest:
            return
        if len(tokens := tokenizer.covering(rest)):
            yield end - back, tokens


def _gathered(log_p: Tensor, rows: Ids, tokens: Ids) -> Floats:
    return log_p[torch.from_numpy(rows), torch.from_numpy(tokens)].cpu().double().numpy()
