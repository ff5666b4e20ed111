"""Caches a model's loss on each validation window in its folder, so that a sweep scores it just once."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hchunk.data.windows import Windows
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import Tally
from hchunk.files import FORMAT_VERSION, read_plain_json, replacing, utf8_path
from hchunk.model.checksums import CONFIG, checksums
from hchunk.version import __version__

FILE_NAME = "validation.safetensors"


def cache_scores(folder: Path, windows: Windows, tally: Tally) -> None:
    """Store `tally`, which must have been computed in float32."""
    columns = {"bits": tally.bits, "units": tally.units, "positions": np.array(tally.positions)}
    with replacing(folder / FILE_NAME) as scratch:
        save_file(columns, scratch, _fingerprint(folder, windows, columns.values()))


def cached_scores(folder: Path, windows: Windows) -> Tally | None:
    """The stored tally. It is None if the file is damaged, or is of other weights, windows or another release."""
    try:
        with utf8_path(folder / FILE_NAME) as path, safe_open(path, "numpy") as file:
            bits, units, positions = columns = list(map(file.get_tensor, ("bits", "units", "positions")))
            if file.metadata() != _fingerprint(folder, windows, columns):
                return None
    except (OSError, SafetensorError, HchunkError):
        return None
    return Tally(bits, windows.total_bytes, positions.tolist(), units)


def _fingerprint(folder: Path, windows: Windows, columns: Iterable[NDArray[np.generic]]) -> dict[str, str]:
    scores = hashlib.sha256(b"".join(column.dtype.str.encode() + column.tobytes() for column in columns)).hexdigest()
    model = checksums(folder, read_plain_json(folder / CONFIG))
    release = f"{__version__}, format {FORMAT_VERSION}"
    return {"text": windows.hash, "context": str(windows.context), "hchunk": release, "scores": scores} | model
