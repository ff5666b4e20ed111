"""Decides whether an H-Net takes one step for each byte, or for each character."""

import os
from pathlib import Path

from hchunk.config import ArmConfig
from hchunk.data.corpus.corpus import Corpus
from hchunk.errors import HchunkError
from hchunk.model.language_model import BYTES
from hchunk.model.storage.folder import ModelFolder
from hchunk.support.text import decoded
from hchunk.tokenizers import Characters, Codec

SAMPLE_BYTES = 3_000_000  # of the training text, on which the characters are counted
MIN_BYTES_PER_POSITION = 1.5  # A smaller saving would not pay for the larger head.
MIN_STAGE_RATE = 1.25  # Below this, a chunk would be little more than a character.
# The other chunkers, plug-ins included, take their ids for bytes.
READ_CHARACTERS = ("learned", "stride", "space")


def with_comparable_chunkers(arms: dict[str, ArmConfig]) -> dict[str, ArmConfig]:
    """If one chunker must read bytes, make all do so. The others would otherwise win by their alphabet alone."""
    if all(arm.chunker.kind in READ_CHARACTERS for arm in arms.values() if arm.chunker):
        return arms
    return {name: arm if arm.start_from else arm.model_copy(update={"characters": False}) for name, arm in arms.items()}


def with_alphabet(arm: ArmConfig, corpus: Corpus, vocab_size: int) -> tuple[ArmConfig, Codec]:
    """Return the arm with the keys of its alphabet and its rate filled in, and that alphabet.

    `vocab_size` is the token arm's. An alphabet is no larger, so that the arms' parameters can be matched.
    """
    of_bytes = _reading(arm, BYTES, 1.0), BYTES
    if not (arm.characters and arm.chunker and arm.chunker.kind in READ_CHARACTERS):
        return of_bytes
    size, earlier = sum(map(len, corpus.sample)), _alphabet_of_start(arm)
    if not earlier and size < MIN_BYTES_PER_POSITION * sum(len(decoded(window)) for window in corpus.sample):
        return of_bytes  # No alphabet could save enough, so there is no need to count.
    alphabet = earlier or Characters.commonest(corpus.train.sample(SAMPLE_BYTES), vocab_size)
    step = round(size / sum(map(len, alphabet.encode(corpus.sample))), 3)
    of_characters = _reading(arm, alphabet, step)
    too_short = arm.chunker.bytes_per_chunk and of_characters.stage_rate < MIN_STAGE_RATE
    if earlier and too_short:
        raise HchunkError(
            f"chunker.bytes_per_chunk: should be over {step * MIN_STAGE_RATE**arm.layout.stages:.3g}, since the model "
            f"that the arm starts from reads {step:.3g} bytes of this text in one step."
        )
    return (of_characters, alphabet) if earlier or (step >= MIN_BYTES_PER_POSITION and not too_short) else of_bytes


def _reading(arm: ArmConfig, alphabet: Codec, step: float) -> ArmConfig:
    """Fill in the keys of an arm that reads `step` bytes at a time, on average."""
    characters = alphabet is not BYTES
    if chunker := arm.chunker:
        least = round(chunker.min_positions * step, 3) if characters else 0
        rate = chunker.bytes_per_chunk and max(chunker.bytes_per_chunk, least)
        chunker = chunker.model_copy(update={"bytes_per_chunk": rate, "min_positions": 1.0})
    keys = {"characters": characters, "alphabet_size": alphabet.vocab_size, "bytes_per_position": step}
    return arm.model_copy(update={**keys, "chunker": chunker})


def _alphabet_of_start(arm: ArmConfig) -> Codec | None:
    """The characters of the model that the arm starts from, if it has any. The arm keeps them on any text."""
    if not arm.start_from:
        return None
    earlier = ModelFolder(Path(os.path.expanduser(arm.start_from.model))).without_weights()
    return earlier.alphabet if earlier.arm.characters else None
