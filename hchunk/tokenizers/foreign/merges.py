"""Finds the merges of a BPE whose file only ranks its tokens, as SentencePiece's and tiktoken's do."""

from collections.abc import Iterator, Sequence
from itertools import pairwise


def merges_of(tokens: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the pair that makes each token, given the tokens in the order in which they are merged.

    Such a BPE joins any two neighbours that spell a token. But a token's text always merges in the same way until
    something crosses its edge, so only one pair ever makes it: the last when that text is encoded alone.
    """
    ranks, never = {token: rank for rank, token in enumerate(tokens)}, len(tokens)
    for token in tokens:
        parts = list(token)
        while len(parts) > 2:
            found = [ranks.get(left + right, never) for left, right in pairwise(parts)]
            if (best := min(found)) == never:
                break
            at = found.index(best)
            parts[at] += parts.pop(at + 1)
        if len(parts) == 2 and parts[0] in ranks and parts[1] in ranks:
            yield parts[0], parts[1]
