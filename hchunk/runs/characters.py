"""Decides whether an H-Net takes one step for each byte, or for each character."""

import os
from pathlib import Path

from hchunk.config import ArmConfig
from hchunk.data.corpus.corpus import Corpus
from hchunk.model.language_model import BYTES
from hchunk.model.storage.folder import ModelFolder
from hchunk.support.text import decoded
from hchunk.tokenizers import Characters, Codec

SAMPLE_BYTES = 3_000_000  # of the training text, on which the characters are counted
MIN_BYTES_PER_POSITION = 1.5  # A smaller saving would not pay for the larger head.
MIN_STAGE_RATE = 1.25  # Below this, a chunk would be little more than a character.
# The other chunkers, plug-ins included, take their ids for bytes.
READ_CHARACTERS = ("learned", "stride", "space")


def with_alphabet(arm: ArmConfig, corpus: Corpus, vocab_size: int) -> tuple[ArmConfig, Codec]:
    """Return the arm with `characters`, `bytes_per_position` and its rate filled in, and the codec that it reads.

    `vocab_size` is the baseline tokenizer's. An alphabet is no larger, so that the arms' parameters can be matched.
    """
    if not (chunker := arm.chunker):
        return arm.model_copy(update={"characters": False, "bytes_per_position": 1.0}), BYTES

    def reading(step: float, rate: float | None, *, characters: bool) -> ArmConfig:
        own = chunker.model_copy(update={"bytes_per_chunk": rate, "min_positions": 1.0})
        return arm.model_copy(update={"characters": characters, "bytes_per_position": step, "chunker": own})

    of_bytes = reading(1.0, chunker.bytes_per_chunk, characters=False), BYTES
    if not (arm.characters and chunker.kind in READ_CHARACTERS):
        return of_bytes
    size, earlier = sum(map(len, corpus.sample)), _alphabet_of_start(arm)
    if not earlier and size < MIN_BYTES_PER_POSITION * sum(len(decoded(window)) for window in corpus.sample):
        return of_bytes  # No alphabet could save enough, so there is no need to count.
    alphabet = earlier or Characters.commonest(corpus.train.sample(SAMPLE_BYTES), vocab_size)
    step = round(size / sum(map(len, alphabet.encode(corpus.sample))), 3)
    rate = chunker.bytes_per_chunk and max(chunker.bytes_per_chunk, round(chunker.min_positions * step, 3))
    of_characters = reading(step, rate, characters=True)
    if (rate and of_characters.stage_rate < MIN_STAGE_RATE) or (not earlier and step < MIN_BYTES_PER_POSITION):
        return of_bytes
    return of_characters, alphabet


def _alphabet_of_start(arm: ArmConfig) -> Codec | None:
    """The characters of the model that the arm starts from, if it has any. The arm keeps them on any text."""
    if not arm.start_from:
        return None
    earlier = ModelFolder(Path(os.path.expanduser(arm.start_from.model))).without_weights()
    return earlier.alphabet if earlier.arm.characters else None
