"""The probability of a continuation, given that a text begins with a context.

For a byte model, the log probability is a sum over the continuation's bytes. A token, however, can span the join and
hold bytes of both. So a token model is charged the probability of the whole text's tokens, divided by that of all the
ways in which the context can end: at a token's edge, or inside a longer token. The choices of one question then share a
divisor, whichever of them have a spanning token.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, tee

import numpy as np
import torch
from torch import Tensor

from hchunk.data.corpus.windows import pieces
from hchunk.evaluation.scoring import batch_bytes, inference, tally
from hchunk.generation.prediction import check_finite
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.support.workers import batched
from hchunk.tokenizers import Codec, Ids

Request = tuple[bytes, bytes]  # a context and its continuation


def likelihoods(model: LanguageModel, pairs: Iterable[Request], precision: str) -> Iterator[tuple[float, bool]]:
    """Yield each continuation's log probability, and whether every unit of it is the model's first choice.

    A request's score is the sum over its windows. A batch of windows can span several requests.
    """
    windows, ahead = tee(_windows(*pair, model.network.context) for pair in pairs)
    batches = batched(chain.from_iterable(ahead), batch_bytes(model), lambda pair: sum(map(len, pair)))
    scores = (score for batch in batches for score in _score(model, batch, precision))
    for own in windows:
        parts = list(islice(scores, len(own)))
        yield float(sum(log_p for log_p, _ in parts)), all(greedy for _, greedy in parts)


def totals(model: LanguageModel, texts: Iterable[bytes], precision: str) -> Iterator[float]:
    """Yield each text's log probability, as `hchunk eval` scores it."""
    for batch in batched(texts, batch_bytes(model)):
        windows = [pieces(text, model.network.context) for text in batch]
        bits = iter(tally(model, chain.from_iterable(windows), precision).bits.tolist() if any(windows) else ())
        yield from (-math.log(2) * sum(islice(bits, len(own))) for own in windows)


def _windows(context: bytes, continuation: bytes, limit: int) -> list[Request]:
    """Cut the continuation into pieces, and pair each with as much of the text before it as fits in `limit` bytes.

    If the whole does not fit, a piece takes at most half a window, which leaves the other half for its context.
    """
    text, at, windows = context + continuation, len(context), []
    for piece in pieces(continuation, limit if len(text) <= limit else limit // 2):
        start = max(0, at + len(piece) - limit)
        while 0 < start < at and text[start] & 0xC0 == 0x80:
            start += 1
        windows.append((text[start:at], piece))
        at += len(piece)
    return windows


@dataclass(frozen=True)
class _Join:
    """A context and its continuation, as the ids of the context alone and of the whole."""

    codec: Codec
    context: Ids
    whole: Ids
    spaced: bool  # whether the continuation starts with whitespace

    @property
    def shared(self) -> int:
        """The number of leading tokens that `context` and `whole` have in common."""
        count = min(len(self.context), len(self.whole))
        return int(np.argmin(np.append(self.context[:count] == self.whole[:count], False)))

    @property
    def rows(self) -> list[Ids]:
        """The sequences that the model must read. The context needs its own if it tokenizes differently alone."""
        return [self.whole] if self.shared == len(self.context) else [self.whole, self.context]

    def score(self, logits: list[Tensor]) -> tuple[float, bool]:
        """Return what `likelihoods` yields, given the logits [units, vocabulary] of each of `rows`."""
        codec = self.codec
        # Offsets are in the text as the tokens spell it, with any prefix space.
        text, join = codec.join(self.whole.tolist()), int(codec.sizes[self.context].sum())
        # No token that starts earlier can reach the join, so the cost up to here cancels.
        skipped = max(0, self.shared - codec.longest)
        # Log probabilities: `paths` of each row up to each of its tokens, and `ways` of each way to end the context.
        ways, paths = [], []
        for ids, row_logits, first in zip(self.rows, logits, (skipped, self.shared + 1), strict=False):
            log_p = row_logits[skipped:].float().log_softmax(1).cpu().double()
            taken = log_p[torch.arange(len(log_p)), torch.from_numpy(ids[skipped:])]
            paths.append(torch.cat([taken.new_zeros(1), taken.cumsum(0)]))
            edges = np.append(0, codec.sizes[ids].cumsum())
            for count in range(first, int(edges.searchsorted(join, "right"))):
                before, rest = paths[-1][count - skipped], text[edges[count] : join]
                if not rest:
                    ways.append(before[None])
                elif len(tokens := self._spanning(rest, text[join])):
                    ways.append(before + log_p[count - skipped, tokens])
        log_p = paths[0][-1] - torch.cat(ways).logsumexp(0)
        check_finite(log_p)
        return float(log_p), self._is_greedy(logits[0], text, join)

    def _spanning(self, rest: bytes, following: int) -> Tensor:
        """The tokens that begin with `rest`, the context's last bytes, and reach past the join.

        The harness takes whitespace at the join to mean that the context's last word is complete. Nothing is then
        charged for that, which gives the number of its own token models wherever no token runs on into whitespace.
        """
        tokens, values = self.codec.extensions(rest)
        return torch.from_numpy(tokens[values == following] if self.spaced else tokens)

    def _is_greedy(self, logits: Tensor, text: bytes, join: int) -> bool:
        """True if every token from the join on is the likeliest of those that agree with the context."""
        edges = np.append(0, self.codec.sizes[self.whole].cumsum())
        first = int(edges.searchsorted(join, "right")) - 1
        best = logits[first:].argmax(1).cpu().numpy()
        if rest := text[edges[first] : join]:
            tokens = self.codec.extensions(rest)[0]
            best[0] = tokens[int(logits[first].cpu()[torch.from_numpy(tokens)].argmax())]
        return bool((best == self.whole[first:]).all())


def _score(model: LanguageModel, pairs: list[Request], precision: str) -> list[tuple[float, bool]]:
    ids = model.tokenizer.encode([text for context, piece in pairs for text in (context, context + piece)])
    joins = [
        _Join(model.tokenizer, context, whole, piece[:1].isspace())
        for context, whole, (_, piece) in zip(ids[::2], ids[1::2], pairs, strict=True)
    ]
    rows = [row for join in joins for row in join.rows]
    with inference(model, precision):
        logits = iter(model.network(pack(rows).to(model.device)).logits.split(list(map(len, rows))))
        return [join.score(list(islice(logits, len(join.rows)))) for join in joins]
