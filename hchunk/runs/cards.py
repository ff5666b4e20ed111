"""Common GPUs, and the notation `8xH100` for several of one kind."""

import re
from typing import NamedTuple

from hchunk.errors import HchunkError

MAX_CARDS = 4096
OTHER_VERSIONS = {"nvl", "ti", "d", "laptop", "mig"}  # With one of these words in its name, a card has another speed.
SUSTAINED = 0.7  # The share of the peak FLOP/s that large matrix products keep up. No data sheet has it.


class Card(NamedTuple):
    """A GPU's figures from NVIDIA's data sheet, or for a GeForce card from its architecture's white paper."""

    teraflops: float  # dense, in 16 bits, summed in float32
    float32_teraflops: float
    gigabytes: float
    bandwidth: float  # of its memory, in GB/s
    link: float  # to another card, in GB/s each way: NVLink if the card has it, or else PCIe
    sustained: float = SUSTAINED
    bfloat16: bool = True  # An older card trains in float16, and is not compiled.


# The A100, H100, H200 and B200 are the SXM boards, unless the name says otherwise.
CARDS = {
    # At its limit of 70 W it keeps up 24 TFLOP/s (forums.developer.nvidia.com/t/about-gpu-peak-performance/264462).
    "T4": Card(65, 8.1, 16, 300, 16, sustained=0.37, bfloat16=False),
    "L4": Card(121, 30.3, 24, 300, 32, sustained=0.5),  # Its limit is 72 W.
    "A10": Card(125, 31.2, 24, 600, 32),
    "RTX3090": Card(71, 35.6, 24, 936, 32),
    "RTX4090": Card(165, 82.6, 24, 1008, 32),
    "L40S": Card(362, 91.6, 48, 864, 32),
    "A100-40GB": Card(312, 19.5, 40, 1555, 300),
    "A100-80GB": Card(312, 19.5, 80, 2039, 300),
    "H100-PCIe": Card(756, 51, 80, 2000, 64),
    "H100": Card(989, 67, 80, 3350, 450),
    "H200": Card(989, 67, 141, 4800, 450),
    "B200": Card(2250, 75, 180, 7700, 900),
}


def parse_cards(text: str) -> tuple[int, str]:
    """Read a text such as "8xH100" or "rtx 4090" as a number of cards and a key of `CARDS`.

    Raises `HchunkError` if the card is unknown or the number is out of range.
    """
    count, name = match.groups() if (match := re.fullmatch(r"\s*([0-9]{1,9})\s*[xX](.*)", text)) else (1, text)
    if not 1 <= int(count) <= MAX_CARDS:
        raise HchunkError(f"--on: the number of cards should be from 1 to {MAX_CARDS:,} (it is {int(count):,}).")
    for known in CARDS:
        if _plain(known) == _plain(name):
            return int(count), known
    raise HchunkError(
        f'--on: "{text[:40]}" names no known card. Write CARD or COUNTxCARD, such as 8xH100, '
        f"with one of: {', '.join(CARDS)}."
    )


def card_named(name: str) -> Card | None:
    """Return the card that CUDA gives a name such as "NVIDIA H100 80GB HBM3", or None if it is not in the table."""
    words = set(re.findall(r"[a-z0-9]+", name.lower().replace("rtx ", "rtx")))
    found = [known for known in CARDS if words >= set(known.lower().split("-"))]
    return CARDS[max(found, key=len)] if found and not words & OTHER_VERSIONS else None


def _plain(name: str) -> str:
    """Drop what people write in many ways, or leave out."""
    return re.sub(r"[\s_-]|nvidia|geforce|tesla|rtx|sxm|gb$", "", name.lower())
