"""Predict and sample what follows a text, which may end in the middle of a token.

After "Once up", the next byte may start a token, or lie inside " upon". A model that is shown only the text's own
tokenization rules the second out, since it has learned that " up" is never followed by "on". So this module lists the
text's token prefixes, the token sequences with which a longer text can begin, and sums over them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from hchunk.config.base import Count, Section, Weight, Whole
from hchunk.data.corpus.windows import cut
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import Floats, batch_bytes
from hchunk.model.decoding import DecodingState
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.model.stepping import Stepper
from hchunk.tokenizers import Codec, Ids


class Settings(Section):
    """The arguments of `Model.generate` and `Model.stream`, with their limits."""

    max_bytes: Annotated[Whole, Field(ge=0)]
    temperature: Weight = 1
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    seed: Annotated[Whole, Field(ge=0)] | None = None
    stop: list[Annotated[bytes, Field(min_length=1)]] = Field(default_factory=list)
    batch_size: Count = 32


# Weights are added up as integers: float32 would lose the rare choices, and Apple's GPUs have no float64.
RESOLUTION = 2**32
MIN_TEMPERATURE = 1e-30  # float32 can still divide by it


def choose(logits: Tensor, draws: Sequence[float], settings: Settings) -> list[int]:
    """Return an index for each row of `logits` [B, choices], given one uniform draw in [0, 1) for each row.

    The temperature applies first, then top-k, then top-p. A logit of -inf is never chosen. A row's choice depends on
    no other row, on any device.
    """
    best, chosen = logits.max(dim=1, keepdim=True)
    check_finite(best)
    if settings.temperature == 0:
        return chosen[:, 0].tolist()
    order = None
    if settings.top_k or settings.top_p < 1:
        logits, order = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
    temperature = min(max(settings.temperature, MIN_TEMPERATURE), 1 / MIN_TEMPERATURE)
    weights = ((logits - best).float() / temperature).exp()
    totals = (weights * RESOLUTION).long().cumsum(1)
    nucleus = totals[:, -1]
    if settings.top_p < 1:  # Keep the weight of the fewest choices whose share reaches top_p.
        nucleus = totals.gather(1, _reaching(totals, nucleus, [settings.top_p] * len(draws)))[:, 0]
    chosen = _reaching(totals, nucleus, [1 - draw for draw in draws])
    return (chosen if order is None else order.gather(1, chosen))[:, 0].tolist()


def _reaching(totals: Tensor, wholes: Tensor, shares: Sequence[float]) -> Tensor:
    """[B, 1]: the index at which each row's running total first reaches `share * whole`."""
    thresholds = [[math.ceil(share * whole)] for share, whole in zip(shares, wholes.tolist(), strict=True)]
    return torch.searchsorted(totals, totals.new_tensor(thresholds))


def check_finite(values: Tensor) -> None:
    if not all(map(math.isfinite, values.flatten().tolist())):
        raise HchunkError("The model's predictions are not finite: its weights are damaged, or training diverged.")


# A pre-tokenizer looks ahead: spaces split by what follows them, and digits can be grouped from the right. So the
# text is also tokenized with each of these behind it.
LOOKAHEADS = [b"a", b"0", b"00"]
# Each token prefix needs its own copy of the state, and a run of spaces can have a hundred prefixes.
PREFIXES_AT_ONCE = 16


@dataclass(frozen=True, eq=False)
class TokenPrefix:
    """Whole tokens `ids`, and then any one of `tokens`, which holds the rest of the text and the next byte."""

    ids: Ids
    overlap: int  # how many bytes of that last token belong to the text
    tokens: Ids
    next_bytes: Ids  # for each of `tokens`


def token_prefixes(codec: Codec, text: bytes) -> list[TokenPrefix]:
    """List a text's token prefixes. They exclude each other, so their probabilities add. A byte model has one."""
    prefixes = []
    # Whether a prefix space comes next can depend on the byte after it, so there can be two stems.
    for stem, next_bytes in codec.prefix.stems(text).items():
        for ids, rest in _beginnings(codec, stem):
            tokens, values = codec.extensions(rest)
            if (allowed := np.isin(values, next_bytes)).any():
                prefixes.append(TokenPrefix(ids, len(rest), tokens[allowed], values[allowed]))
    return prefixes


def _beginnings(codec: Codec, stem: bytes) -> list[tuple[Ids, bytes]]:
    """Wherever the next byte's token can start, list the tokenizations up to there, each with the bytes left over."""
    first = max(0, len(stem) + 1 - codec.longest)
    places = {at for at in range(first, len(stem) + 1) if len(codec.extensions(stem[at:])[0])}
    texts = [stem[:at] for at in places] + [stem + probe for probe in _character_ends(stem) or LOOKAHEADS]
    beginnings = set()
    for ids in codec.spell(texts):
        tokens, edges = ids.tolist(), [0, *codec.sizes[ids].cumsum().tolist()]
        beginnings |= {(edge, *tokens[:count]) for count, edge in enumerate(edges) if edge in places}
    return [(np.array(ids, dtype=np.int64), stem[at:]) for at, *ids in sorted(beginnings)]


def _character_ends(text: bytes) -> list[bytes]:
    """If the text ends inside a character, list one way to finish it for each possible next byte.

    A tokenizer merges only whole characters, so it has to be shown the end.
    """
    for back in range(1, min(3, len(text)) + 1):
        if text[-back] & 0xC0 != 0x80:
            missing = sum(text[-back] >= lead for lead in (0xC2, 0xE0, 0xF0)) + 1 - back
            return [bytes([value, *[0x80] * (missing - 1)]) for value in range(0x80, 0xC0) if missing > 0]
    return []


def window(text: bytes, context: int) -> bytes:
    """Return the end of the text that the model reads. A window with no room for a byte drops its oldest quarter."""
    edges = cut(text, max(4, context // 4))  # Four bytes hold any character.
    return text[next(edge for edge in edges if len(text) - edge < context) :]


def prefill(model: LanguageModel, rows: Sequence[Ids], state: DecodingState, stepper: Stepper | None = None) -> Tensor:
    """Fill each row of `state` from its ids, and return the next unit's logits: [B, vocabulary]."""
    stepper = stepper or model.network
    count = max(1, batch_bytes(model) // (1 + max(map(len, rows))))
    parts = torch.arange(len(rows), device=model.device).split(count)
    packed = (pack(rows[at : at + count], read_last=True).to(model.device) for at in range(0, len(rows), count))
    return torch.cat([stepper.prefill(ids, state.part(part)) for ids, part in zip(packed, parts, strict=True)])


def prefix_log_probabilities(model: LanguageModel, stepper: Stepper, prefixes: list[TokenPrefix]) -> Tensor:
    """Return the log probability of each prefix with each of its last tokens, given the ids that all share."""
    columns = zip(*(prefix.ids.tolist() for prefix in prefixes), strict=False)
    shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns)))
    trunk = DecodingState.empty(1, model.device)
    logits = prefill(model, [prefixes[0].ids[:shared]], trunk, stepper)
    groups = (prefixes[at : at + PREFIXES_AT_ONCE] for at in range(0, len(prefixes), PREFIXES_AT_ONCE))
    return torch.cat([log_p for group in groups for log_p in _branches(stepper, group, shared, trunk, logits)])


def _branches(
    stepper: Stepper, prefixes: list[TokenPrefix], shared: int, trunk: DecodingState, logits: Tensor
) -> list[Tensor]:
    """Step through each prefix's own ids, from a copy of `trunk`, the state after the shared ids."""
    state, tails = trunk.copy([0] * len(prefixes)), [prefix.ids[shared:] for prefix in prefixes]
    log_p = logits.log_softmax(1).repeat(len(prefixes), 1)
    for at in range(max(map(len, tails))):
        unfinished = [[row, tail[at]] for row, tail in enumerate(tails) if at < len(tail)]
        rows, ids = torch.tensor(unfinished).to(logits.device).T
        log_p[rows] = log_p[rows, ids, None] + stepper.advance(ids, state.part(rows))[0].log_softmax(1)
    return [own[torch.from_numpy(prefix.tokens)] for own, prefix in zip(log_p, prefixes, strict=True)]


def next_byte_probabilities(model: LanguageModel, text: bytes) -> Floats:
    """Return the probability of each of the 256 values of the byte that follows the text."""
    prefixes = token_prefixes(model.tokenizer, window(text, model.network.context))
    weights = prefix_log_probabilities(model, model.network, prefixes).cpu().double().softmax(0)
    check_finite(weights)
    next_bytes = np.concatenate([prefix.next_bytes for prefix in prefixes])
    return np.bincount(next_bytes, weights.numpy(), minlength=256).astype(np.float64)
