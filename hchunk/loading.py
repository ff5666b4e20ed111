"""`hchunk.load`, and the `Model` that it returns. The methods check their arguments and call the packages below."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch

from hchunk.boundaries.marks import Boundaries, shifted_to_predicted, stream_characters
from hchunk.boundaries.segmentation import segment_texts, stage_count
from hchunk.boundaries.vectors import Embeddings, embed
from hchunk.config.base import validate
from hchunk.data.arguments import as_bytes
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import Floats, Score, score_texts
from hchunk.generation import batch, prediction
from hchunk.generation.prediction import Settings
from hchunk.integrations.hub import open_model
from hchunk.model.language_model import LanguageModel
from hchunk.report.display import as_html, view
from hchunk.report.models import boundaries_view, embeddings_view, model_summary, model_view, score_view
from hchunk.support.arguments import PRECISIONS, checked_shift, one_of, public
from hchunk.support.files import PathLike
from hchunk.support.hub import Repository
from hchunk.support.text import printable

if TYPE_CHECKING:
    import pandas

Text = bytes | str
Item = TypeVar("Item")

view.register(Score, score_view)
view.register(Boundaries, boundaries_view)
view.register(Embeddings, embeddings_view)


class Model:
    """A trained H-Net or token model, as `hchunk.load` returns it.

    Every method takes its text as bytes, or as a str that it encodes as UTF-8. `score` cuts a long text into windows as
    training does, and reads each on its own. `boundaries` and `embed` read it in overlapping windows. Given a list of
    texts, all three read them in batches, and return a list.
    """

    def __init__(self, _inner: LanguageModel, _precision: str, _hub_name: str | None = None) -> None:
        self._inner, self._precision = _inner, _precision
        self._folder, self._hub_name = Path(_inner.folder or "").absolute(), _hub_name

    @property
    def module(self) -> torch.nn.Module:
        """The network itself. Changes to it show in every method, and in `hchunk.evaluate`.

        It takes one flat tensor of ids, with -1 in front of each text, and its output's `logits` has a row for each.
        """
        return self._inner.network

    @overload
    def score(self, text: Text) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, text: Iterable[Text]) -> list[Score]: ...
    @public
    def score(self, text: Text | Iterable[Text]) -> Score | list[Score]:
        """Measure the cost in bits of each unit of a text: a byte, a character or a token, as the model reads them.

        Args:
            text: One text, or a list of texts.

        Returns:
            A `Score`, with `bits`, `ends` and `bits_per_byte`. A list of texts gives a list of them.

        Raises:
            HchunkError: The model's scores are not finite.
        """
        return _one_or_list(text, score_texts(self._inner, _texts(text), self._precision))

    @overload
    def boundaries(self, text: Text, *, shift: int | None = ...) -> Boundaries: ...  # type: ignore[overload-overlap]
    @overload
    def boundaries(self, text: Iterable[Text], *, shift: int | None = ...) -> list[Boundaries]: ...
    @public
    def boundaries(self, text: Text | Iterable[Text], *, shift: int | None = None) -> Boundaries | list[Boundaries]:
        """Find where chunks start. A chunk is the text that one step of the main network predicts, in whole characters.

        Args:
            text: One text, or a list of texts.
            shift: As for `export_boundaries`.

        Returns:
            A list of byte offsets for each stage, outermost first. A token model has one list, of its tokens' starts.
            A list of texts gives a list of these.

        Raises:
            HchunkError: `shift` is out of range.
        """
        found = segment_texts(self._inner, _texts(text), self._precision, checked_shift(shift))
        return _one_or_list(text, list(map(Boundaries.of, found)))

    @overload
    def embed(self, text: Text, stage: int = ..., *, shift: int | None = ...) -> Embeddings: ...  # type: ignore[overload-overlap]
    @overload
    def embed(self, text: Iterable[Text], stage: int = ..., *, shift: int | None = ...) -> list[Embeddings]: ...
    @public
    def embed(
        self, text: Text | Iterable[Text], stage: int = -1, *, shift: int | None = None
    ) -> Embeddings | list[Embeddings]:
        """Compute a vector for each chunk in `boundaries(text, shift=shift)[stage]`.

        A chunk's vector is what the levels inside that stage give for predicting it. It has read the text before the
        chunk, so the next chunk's vector is the first to have read it. A token model gives its last hidden state, which
        has read the token.

        Args:
            text: One text, or a list of texts.
            stage: The stage whose chunks to take: 0 for the outermost, and -1 for the innermost.
            shift: As for `export_boundaries`.

        Returns:
            An `Embeddings`, with the chunks' `vectors` and their byte `spans`. A list of texts gives a list of them.

        Raises:
            HchunkError: The model has no such stage, or `shift` is out of range.
        """
        if not -(count := stage_count(self._inner)) <= stage < count:
            raise HchunkError(f"embed: stage should be from {-count} to {count - 1} for this model, not {stage}.")
        return _one_or_list(
            text, list(embed(self._inner, _texts(text), stage % count, self._precision, checked_shift(shift)))
        )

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
    @public
    def generate(
        self,
        prompt: Text | Iterable[Text],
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
        return _one_or_list(prompt, batch.generate(self._inner, _texts(prompt), settings, self._precision))

    @public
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
        """Continue one prompt as `generate` does, a character at a time.

        Args:
            prompt: One text.
            max_bytes, temperature, top_k, top_p, seed, stop: As for `generate`.
            marks: Put a mark in front of each character where a chunk or a token starts.

        Returns:
            An iterator over the new characters. Control characters and invalid bytes are escaped.

        Raises:
            HchunkError: A setting is out of range, or the model's predictions are not finite.
        """
        settings = _settings(stop, max_bytes=max_bytes, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        new = batch.stream(self._inner, text := as_bytes(prompt), settings, self._precision)
        if marks and self._inner.arm.chunker:
            new = shifted_to_predicted(new, self.boundaries(text + b" "), len(text))
        return stream_characters(new, marks=marks)

    @public
    def next_byte_probabilities(self, text: Text) -> Floats:
        """Predict the byte that follows a text. A token model sums over the tokens that this byte can lie in.

        Args:
            text: The text so far.

        Returns:
            An array with the probability of each of the 256 bytes.

        Raises:
            HchunkError: The model's predictions are not finite.
        """
        with batch.generating(self._inner, self._precision):
            return prediction.next_byte_probabilities(self._inner, as_bytes(text))

    def to_pandas(self) -> "pandas.DataFrame":
        """Describe the model's levels.

        Returns:
            A data frame with a row for each level, outermost first. Its columns are `stacks`, `width` and `parameters`,
            which leaves out those of the levels inside.
        """
        import pandas

        return pandas.DataFrame(self._inner.levels()).rename_axis("level")

    def __repr__(self) -> str:
        return f"<Model {printable(model_summary(self._inner, self._name, self._precision))}>"

    def _repr_html_(self) -> str | None:
        return as_html(model_view(self._inner, self._name, self._precision))

    @property
    def _name(self) -> str:
        return str(self._hub_name or self._inner.folder)


def _one_or_list(given: Text | Iterable[Text], results: list[Item]) -> Item | list[Item]:
    """Return one result if one text was given, and a list if a list was."""
    return results[0] if isinstance(given, Text) else results


def _texts(texts: Text | Iterable[Text]) -> list[bytes]:
    return [as_bytes(texts)] if isinstance(texts, Text) else [as_bytes(text) for text in texts]


def _settings(stop: Text | Iterable[Text], **keys: Any) -> Settings:
    return validate(Settings, keys | {"stop": _texts(stop)}, "generate")


@public
def load(path: PathLike, *, device: str = "auto", precision: str = "float32") -> Model:
    """Load a trained model. No code from its folder is run.

    Args:
        path: A model folder such as "runs/first/hnet", or "OWNER/NAME[@REVISION][:ARM]" on the Hugging Face Hub.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "float32", or "bfloat16", in which near-ties can flip boundaries.

    Returns:
        The `Model`, which scores text, finds its boundaries and generates.

    Raises:
        HchunkError: The model is missing or damaged, or the device or the precision is not available.
    """
    one_of(PRECISIONS, "precision", precision)
    name = os.fspath(path)
    from_hub = "/" in name and Repository.named(name)
    return Model(open_model(name, device), precision, name if from_hub else None)
