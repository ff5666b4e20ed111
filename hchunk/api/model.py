"""A trained model."""

from pathlib import Path

from hchunk.api.arguments import PRECISIONS, as_bytes, one_of
from hchunk.data.documents import Document
from hchunk.evaluation.boundaries import segment
from hchunk.evaluation.scoring import Score, score_text
from hchunk.files import PathLike
from hchunk.models.devices import pick_device
from hchunk.models.folder import Reader, load_model


class Model:
    """What `hchunk.load` returns. A str is read as UTF-8, and a long text is cut into windows as in training."""

    def __init__(self, _reader: Reader, _precision: str) -> None:
        self._reader, self._precision = _reader, _precision

    def score(self, text: bytes | str) -> Score:
        """The cost in bits of each byte, or of each token for a token model."""
        return score_text(self._reader, as_bytes(text), self._precision)

    def boundaries(self, text: bytes | str) -> list[list[int]]:
        """The byte offsets where chunks start: one list a stage, outermost first. A token model gives one list."""
        (segmented,) = segment(self._reader, [Document("", as_bytes(text))], self._precision)
        return segmented.starts


def load(path: PathLike, *, device: str = "auto", precision: str = "float32") -> Model:
    """Load a model folder, such as "runs/first/hnet"."""
    one_of(PRECISIONS, "precision", precision)
    return Model(load_model(Path(path), pick_device(device)), precision)
