"""The public `Model`, and the public functions that load or take one. They check arguments, and call the packages."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from hchunk.arguments import PRECISIONS, OneOrMore, checked_shift, listed, one_of
from hchunk.boundaries.comparison import BoundaryComparison, compare
from hchunk.boundaries.export import export
from hchunk.boundaries.marks import stream_characters
from hchunk.boundaries.segmentation import segment_texts
from hchunk.config.loading import validate
from hchunk.data.arguments import as_bytes, reading
from hchunk.evaluation.scoring import Floats, Score, score_text
from hchunk.files import PathLike
from hchunk.generation import batch, prediction
from hchunk.generation.settings import Settings
from hchunk.integrations.hub import open_model
from hchunk.model.folder import LanguageModel

Text = bytes | str


class Model:
    """A trained H-Net or token model, as `hchunk.load` returns it.

    Every method takes its text as bytes, or as a str that it encodes as UTF-8. `score` and `boundaries` cut a long
    text into windows as training does, and read each window on its own.
    """

    def __init__(self, _inner: LanguageModel, _precision: str) -> None:
        self._inner, self._precision = _inner, _precision

    def score(self, text: bytes | str) -> Score:
        """Return the cost in bits of each byte of `text`, or of each token for a token model.

        Raises:
            HchunkError: The model's scores are not finite.
        """
        return score_text(self._inner, as_bytes(text), self._precision)

    def boundaries(self, text: bytes | str, *, shift: int = 0) -> list[list[int]]:
        """Return the byte offsets in `text` where chunks start: one list for each stage, outermost first.

        A token model returns one list, of its tokens' starts. `shift` is as for `export_boundaries`.

        Raises:
            HchunkError: `shift` is out of range.
        """
        (segmented,) = segment_texts(self._inner, [as_bytes(text)], self._precision)
        return segmented.shifted(checked_shift(shift)).starts

    # fmt: off
    @overload
    def generate(
        self, prompt: Text, max_bytes: int = ..., *, temperature: float = ..., top_k: int | None = ...,
        top_p: float = ..., seed: int | None = ..., stop: Text | Iterable[Text] = ..., batch_size: int = ...,
    ) -> bytes: ...
    @overload
    def generate(
        self, prompt: list[bytes] | list[str] | list[Text] | tuple[Text, ...], max_bytes: int = ..., *,
        temperature: float = ..., top_k: int | None = ..., top_p: float = ..., seed: int | None = ...,
        stop: Text | Iterable[Text] = ..., batch_size: int = ...,
    ) -> list[bytes]: ...
    # fmt: on
    def generate(
        self,
        prompt: Text | Sequence[Text],
        max_bytes: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Text | Iterable[Text] = (),
        batch_size: int = 32,
    ) -> bytes | list[bytes]:
        """Continue a prompt. Whenever the text fills the model's context, its oldest quarter is dropped.

        Args:
            prompt: One text, or a list of texts.
            max_bytes: The most new bytes for each prompt.
            temperature: Divides the logits. 0 is greedy.
            top_k: Sample from this many of the likeliest bytes or tokens.
            top_p: Sample from the fewest bytes or tokens that hold this share of the probability.
            seed: Makes the samples repeatable.
            stop: One or more strings. The new text ends before the first of them to appear.
            batch_size: How many prompts generate at once.

        Returns:
            The new bytes without the prompt, or a list of them for a list of prompts.

        Raises:
            HchunkError: A setting is out of range, or the model's predictions are not finite.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        settings = _settings(stop, max_bytes=max_bytes, batch_size=batch_size, **sampling)
        texts = batch.generate(self._inner, _texts(prompt), settings, self._precision)
        return texts[0] if isinstance(prompt, _ONE_TEXT) else texts

    def stream(
        self,
        prompt: Text,
        max_bytes: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Text | Iterable[Text] = (),
        marks: bool = False,
    ) -> Iterator[str]:
        """Yield the text of `generate` a character at a time, with control characters and invalid bytes escaped.

        `marks` puts a mark in front of each character where a chunk or a token starts. The other arguments and the
        errors are those of `generate`.
        """
        settings = _settings(stop, max_bytes=max_bytes, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        return stream_characters(batch.stream(self._inner, as_bytes(prompt), settings, self._precision), marks=marks)

    def next_byte_probabilities(self, text: Text) -> Floats:
        """Return the probability of each of the 256 bytes after `text`.

        A token model sums over the tokens that the next byte can lie in.

        Raises:
            HchunkError: The model's predictions are not finite.
        """
        with batch.generating(self._inner, self._precision):
            return prediction.next_byte_probabilities(self._inner, as_bytes(text))


_ONE_TEXT = str, bytes, bytearray


def _texts(texts: Text | Iterable[Text]) -> list[bytes]:
    return [as_bytes(texts)] if isinstance(texts, _ONE_TEXT) else [as_bytes(text) for text in texts]


def _settings(stop: Text | Iterable[Text], **keys: Any) -> Settings:
    return validate(Settings, keys | {"stop": _texts(stop)}, "generate")


def load(path: PathLike, *, device: str = "auto", precision: str = "float32") -> Model:
    """Load a trained model. No code from its folder is run.

    Args:
        path: A model folder such as "runs/first/hnet", or "OWNER/NAME[@REVISION][:ARM]" on the Hugging Face Hub.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "float32", or "bfloat16", in which near-ties can flip boundaries.

    Raises:
        HchunkError: The model is missing or damaged, or the device or the precision is not available.
    """
    one_of(PRECISIONS, "precision", precision)
    return Model(open_model(path, device), precision)


def export_boundaries(
    model: Model,
    data: OneOrMore,
    *,
    out: PathLike | None = None,
    format: str | None = None,
    probabilities: bool = False,
    characters: bool = False,
    chunks: bool = False,
    shift: int = 0,
    field: str = "text",
    data_format: str = "auto",
    encoding: str | None = None,
    exclude: OneOrMore = (),
    max_bytes: int | None = None,
    fasta_upper: bool = False,
    fasta_split_at_n: int | None = None,
) -> None:
    """Write where a model starts its chunks or tokens in each document.

    Args:
        model: A model from `hchunk.load`.
        data: Files, folders, globs, "hub:NAME", or "-" for standard input.
        out: The file to write. The default is standard output.
        format: "jsonl", "parquet", "text" or "html". The default follows the suffix of `out`, or else is "jsonl".
        probabilities: Add the router's probabilities.
        characters: Add offsets in characters.
        chunks: Add the text of the chunks.
        shift: Move each start that is not forced this many bytes later, from -4 to 4. A router tends to start a chunk
            at the last byte before a word, so 1 gives whole words and whole characters.
        field, data_format, encoding, exclude, max_bytes, fasta_upper, fasta_split_at_n: How to read `data`, as in the
            config's `data` section.

    Raises:
        HchunkError: The text cannot be read, `out` is one of the inputs, or the format cannot hold what was asked for.
    """
    how = reading(field, data_format, encoding, exclude, max_bytes, fasta_upper, fasta_split_at_n)
    wanted = {"probabilities": probabilities, "characters": characters, "chunks": chunks}
    flags = {name for name in wanted if wanted[name]}
    path = None if out is None else Path(out)
    export(model._inner, model._precision, listed(data), how, path, format, flags, checked_shift(shift))


def compare_boundaries(
    model: Model,
    data: OneOrMore = (),
    *,
    against: OneOrMore = (),
    shift: int = 0,
    field: str = "text",
    data_format: str = "auto",
    encoding: str | None = None,
    exclude: OneOrMore = (),
    max_bytes: int | None = None,
    fasta_upper: bool = False,
    fasta_split_at_n: int | None = None,
) -> BoundaryComparison:
    """Score a model's boundaries against others, and count its chunks.

    Args:
        model: A model from `hchunk.load`.
        data: The text, as for `export_boundaries`. The default is the text of the first gold file in `against`.
        against: Each is "words", "characters", "bpe", a tokenizer, a model, or a file of gold segmentations.
        shift: First move the model's starts, as `export_boundaries` does.
        field, data_format, encoding, exclude, max_bytes, fasta_upper, fasta_split_at_n: How to read `data`, as in the
            config's `data` section.

    Returns:
        The dict that `hchunk boundaries --against ... --json` prints.

    Raises:
        HchunkError: The text or a reference cannot be read, or a gold segmentation does not fit its text.
    """
    how = reading(field, data_format, encoding, exclude, max_bytes, fasta_upper, fasta_split_at_n)
    return compare(model._inner, model._precision, listed(data), how, listed(against), checked_shift(shift))
