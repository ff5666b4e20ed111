"""List the token prefixes of a text: the token sequences that a longer text which begins with it can begin with.

After "Once up", the next byte may start a token, or lie inside " upon". A model that is shown only the text's own
tokenization rules the second out, since it has learned that " up" is never followed by "on".
"""

from dataclasses import dataclass

import numpy as np

from hchunk.tokenizers import Ids, Tokenizer

# A pre-tokenizer looks ahead: spaces split by what follows them, and digits can be grouped from the right.
PROBES = [b"a", b"0", b"00"]


@dataclass(frozen=True, eq=False)
class TokenPrefix:
    """Whole tokens `ids`, and then any one of `tokens`, which holds the rest of the text and the next byte."""

    ids: Ids
    overlap: int  # how many bytes of that last token belong to the text
    tokens: Ids
    next_bytes: Ids  # for each of `tokens`


def token_prefixes(tokenizer: Tokenizer, text: bytes) -> list[TokenPrefix]:
    """No token sequence begins with two of the prefixes, so their probabilities add. A byte model has exactly one."""
    prefixes = []
    # Whether a prefix space comes next can depend on the byte after it, so there can be two stems.
    for stem, next_bytes in tokenizer.prefix.stems(text).items():
        for ids, rest in _beginnings(tokenizer, stem):
            tokens, values = tokenizer.extensions(rest)
            if (allowed := np.isin(values, next_bytes)).any():
                prefixes.append(TokenPrefix(ids, len(rest), tokens[allowed], values[allowed]))
    return prefixes


def narrowed(prefixes: list[TokenPrefix], index: int) -> TokenPrefix:
    """Pick one last token, by its index in all the prefixes' `tokens` joined. Return its prefix, with it alone."""
    for prefix in prefixes:
        if index < len(prefix.tokens):
            break
        index -= len(prefix.tokens)
    return TokenPrefix(prefix.ids, prefix.overlap, prefix.tokens[index, None], prefix.next_bytes[index, None])


def _beginnings(tokenizer: Tokenizer, stem: bytes) -> list[tuple[Ids, bytes]]:
    """Wherever the next byte's token can start, list the tokenizations up to there, each with the bytes left over."""
    first = max(0, len(stem) + 1 - tokenizer.longest)
    places = {at for at in range(first, len(stem) + 1) if len(tokenizer.extensions(stem[at:])[0])}
    texts = [stem[:at] for at in places] + [stem + probe for probe in _character_ends(stem) or PROBES]
    beginnings = set()
    for ids in tokenizer.spell(texts):
        tokens, edges = ids.tolist(), [0, *tokenizer.sizes[ids].cumsum().tolist()]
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
