"""Reads a tiktoken file: on each line, a token in base64 and its rank, which is also its id."""

import base64
import re

from tokenizers import models

from hchunk.errors import HchunkError
from hchunk.tokenizers.foreign.merges import merges_of
from hchunk.tokenizers.foreign.patterns import expression, for_tokenizers
from hchunk.tokenizers.spec import Spec, spec_of, to_name
from hchunk.tokenizers.splitting import byte_level
from hchunk.tokenizers.subwords import PROBES

_LINE = re.compile(rb"\s*([A-Za-z0-9+/]*=*)[ \t]+(\d+)[ \t\r]*$", re.MULTILINE)


def recognises(content: bytes) -> bool:
    return bool(_LINE.match(content))


def read(content: bytes, pattern: str | None) -> Spec:
    """Convert the file, and check the result against tiktoken, whose own loader would serve a stale copy of a file."""
    import tiktoken

    regex, ranks = expression(pattern), _ranks(content)
    ids = {to_name(token): rank for token, rank in ranks.items()}
    merges = list(merges_of(sorted(ids, key=ids.__getitem__)))
    try:
        library = tiktoken.Encoding("", pat_str=regex, mergeable_ranks=ranks, special_tokens={})
        backend = byte_level(models.BPE(ids, merges, ignore_merges=True), [for_tokenizers(regex)])
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise HchunkError(f"the pattern is not a regular expression that hchunk can use ({error}).") from error
    # The longest tokens, run together, make words that a pattern splits in many ways.
    longest = b"".join(sorted(ranks, key=len)[-500:]).decode(errors="ignore")
    for probe in (*PROBES, longest):
        if library.encode_ordinary(probe) != backend.encode(probe).ids:
            raise HchunkError("the pattern leaves some text out, or uses syntax that only tiktoken reads.")
    return spec_of(backend)


def _ranks(content: bytes) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(content.splitlines(), 1):
        if match := _LINE.fullmatch(line):
            ranks[base64.b64decode(match[1])] = int(match[2])
        elif line.strip():
            raise HchunkError(f"line {number} is not a token in base64 and its rank.")
    ranks.pop(b"", None)  # Whisper's files end with an empty token.
    if len(set(ranks.values())) < len(ranks) or any(bytes([value]) not in ranks for value in range(256)):
        raise HchunkError("a tiktoken file needs a token for each of the 256 bytes, and a rank of its own for each.")
    return ranks
