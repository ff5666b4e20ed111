"""The arms that `controls: true` adds: each H-Net again, with a fixed rule in place of its router."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from hchunk.config import ArmConfig, ChunkerConfig
from hchunk.config.recipes import RATE_FOLLOWS_TEXT, RATE_RATIO, same_rate
from hchunk.errors import HchunkError
from hchunk.runs.identity import arm_keys

# The chunker's keys that a fixed rule reads. The others are the router's.
RULE_KEYS = {"kind", "bytes_per_chunk", "pooling", "max_length"}
# If `max_length` must cut a word into more chunks than this on average, the space rule is little more than a stride.
MOST_CHUNKS_PER_WORD = 4


def hnets_of(arms: dict[str, ArmConfig]) -> list[str]:
    """Name the arms that get controls. Raises `HchunkError` if there are none, or one starts from a trained model."""
    names = [name for name, arm in arms.items() if arm.chunker and arm.chunker.kind == "learned"]
    if not names:
        raise HchunkError("controls: no arm has chunker.kind=learned, so there is no router to compare them with.")
    if started := next((name for name in names if arms[name].start_from), None):
        raise HchunkError(
            f"controls: {started} starts from a trained model, and its controls would have no such start."
        )
    return names


def controls_of(
    hnet: ArmConfig, rate_of: Callable[[ArmConfig], float], context: int
) -> Iterator[tuple[str, ArmConfig | str]]:
    """Yield each kind of control, with its arm or else the reason that it is left out.

    `hnet` has nothing left open. `rate_of` measures an arm's bytes per chunk on a sample of the training text.
    """
    assert hnet.chunker
    assert hnet.chunker.bytes_per_chunk
    target, own = hnet.chunker.bytes_per_chunk, hnet.chunker.model_dump(include=RULE_KEYS)

    def with_rule(kind: str, **keys: Any) -> ArmConfig:
        keys |= {"kind": kind, "bytes_per_chunk": None if kind in RATE_FOLLOWS_TEXT else target}
        return hnet.model_copy(update={"chunker": ChunkerConfig(**own | keys)})

    yield "stride", with_rule("stride")

    # The space rule has no target, but a lower `max_length` shortens its chunks by cutting long words. That can make
    # the rule worse, and flatter the router, so it takes the highest one that gives about the H-Net's rate.
    rate_at = cache(lambda length: rate_of(with_rule("space", max_length=length)))
    lengths = [*range(2, hnet.chunker.max_length or context), hnet.chunker.max_length]
    length = lengths[max(0, bisect_right(lengths, RATE_RATIO * target, key=rate_at) - 1)]
    if rate_at(None) > MOST_CHUNKS_PER_WORD * rate_at(length):
        yield "space", "this text has too few spaces to divide it into words"
    elif not same_rate(rate_at(length), target):
        yield "space", f"that rule makes chunks of {rate_at(length):.1f} bytes on this text, and not {target:.1f}"
    else:
        yield "space", with_rule("space", max_length=length)


def are_alike(one: ArmConfig, other: ArmConfig) -> bool:
    """Whether two arms differ at most in their router's keys and the rows of their table, which `match` rounds."""

    def keys(arm: ArmConfig) -> dict[str, Any]:
        return arm_keys(arm) | {
            "ngram_rows": None,
            "chunker": arm.chunker and arm.chunker.model_dump(include=RULE_KEYS),
        }

    return keys(one) == keys(other)
