"""The public `Tokenizer`, and the functions that load and train one. Only distilling a model imports torch."""

import logging
import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from hchunk.config import Config, Reading, TokenizerConfig
from hchunk.config.base import validate
from hchunk.config.data import Source
from hchunk.config.trees import overridden
from hchunk.data.arguments import Data, ReadingOptions, as_bytes, as_sources, given_keys, reading_of
from hchunk.data.cache import Cache
from hchunk.data.corpus.store import read_store
from hchunk.data.corpus.token_ids import tokenizer_sample
from hchunk.data.corpus.windows import stored_windows
from hchunk.errors import HchunkError
from hchunk.report.outputs import writable
from hchunk.support.arguments import checked_shift, listed, public
from hchunk.support.files import PathLike, write_text
from hchunk.support.warnings import warn
from hchunk.tokenizers import Subwords, make_tokenizer
from hchunk.tokenizers.making import about_repairs, needs_text
from hchunk.tokenizers.sources import local_files, local_model, open_tokenizer

if TYPE_CHECKING:
    from hchunk.boundaries.distillation import DistillationReport

log = logging.getLogger("hchunk")

DEFAULT_CONTEXT = Config.model_fields["context"].default
DISTILLING_KEYS = ("vocab_size", "max_bytes", "balance")


class Tokenizer:
    """Turns bytes into token ids and back. `hchunk.load_tokenizer` and `hchunk.train_tokenizer` return one."""

    def __init__(self, _subwords: Subwords, _report: "DistillationReport | None" = None) -> None:
        self._subwords, self._report = _subwords, _report

    @property
    def report(self) -> "DistillationReport | None":
        """A dict that compares a tokenizer just distilled from a model with a BPE of its size.

        It is None for any other tokenizer, and if the text was too short to hold some out.
        """
        return self._report

    @property
    def vocab_size(self) -> int:
        """The number of ids, special tokens included."""
        return self._subwords.vocab_size

    @property
    def loses(self) -> str | None:
        """Why `decode` may not return the bytes that `encode` was given. None if hard test texts decode exactly."""
        return self._subwords.loses

    def __repr__(self) -> str:
        return f"<Tokenizer: {self._subwords.model}, {self.vocab_size:,} tokens{', loses bytes' * bool(self.loses)}>"

    @public
    def encode(self, text: bytes | str) -> list[int]:
        """Turn a text into ids. No special token is added, and no text gives one.

        Args:
            text: Bytes, or a str, which counts as its UTF-8.

        Returns:
            The ids. Unless `loses` is None, they may spell other bytes than the text's.

        Raises:
            HchunkError: `text` is neither bytes nor a str.
        """
        return self._subwords.encode_lossily([as_bytes(text)])[0].tolist()

    @public
    def decode(self, ids: Iterable[int]) -> bytes:
        """Turn ids back into text.

        Args:
            ids: Token ids, such as those of `encode`.

        Returns:
            The bytes that the ids stand for.

        Raises:
            HchunkError: An id is outside the vocabulary.
        """
        ids = list(map(operator.index, ids))
        if (wrong := next((token for token in ids if not 0 <= token < self.vocab_size), None)) is not None:
            raise HchunkError(f"{wrong} is not an id of this tokenizer, whose ids go from 0 to {self.vocab_size - 1}.")
        return self._subwords.decode(ids)


@public
def load_tokenizer(source: PathLike) -> Tokenizer:
    """Load a tokenizer. No code from the source is run.

    Args:
        source: A tokenizer.json, a SentencePiece model, a tiktoken file or a merges.txt, a folder that holds one, or a
            name on the Hugging Face Hub. A tiktoken file needs its pattern, as in "ranks.tiktoken#cl100k_base".

    Returns:
        The tokenizer.

    Raises:
        HchunkError: The tokenizer is missing or cannot be read, or the source is a model that reads bytes.
    """
    return Tokenizer(open_tokenizer(*listed(source)))


@public
def train_tokenizer(
    data: Data = (),
    overrides: Mapping[str, Any] | Iterable[str] = (),
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    from_model: PathLike | None = None,
    shift: int | None = None,
    **reading: Unpack[ReadingOptions],
) -> Tokenizer:
    """Train a tokenizer, edit an existing one, or distil one from an H-Net's chunks.

    Args:
        data: Paths or texts, as for `export_boundaries`. With `from_model`, the default is that model's training text.
        overrides: "KEY=VALUE" strings or a dict, for keys of an arm's `tokenizer` section. `source` names one to edit.
        out: The tokenizer.json to write.
        overwrite: Replace `out` if it exists. An input or a model's file is never replaced.
        from_model: An H-Net, as `hchunk.load` takes it. Its commonest innermost chunks become the tokens.
        shift: With `from_model`, as for `export_boundaries`. By default a token takes the space in front of its word.
        **reading: How to read the text, as for `export_boundaries`.

    Returns:
        The tokenizer. A distilled one has a `report`.

    Raises:
        HchunkError: A key is unknown or does not apply, the text or the model cannot be read, or `out` may not be
            replaced.
    """
    written = overrides.items() if isinstance(overrides, Mapping) else listed(overrides)
    settings = validate(TokenizerConfig, overridden({}, written), "tokenizer")
    paths = as_sources(data, how := reading_of(given_keys(reading)), "data")
    if settings.dropout:
        raise HchunkError("dropout acts while a model trains, and is not saved in a tokenizer. Set it in the arm.")
    if shift is not None and from_model is None:
        raise HchunkError("--shift moves a model's starts, so it needs --from-model.")
    if from_model is None and needs_text(settings) and not paths:
        raise HchunkError("Name at least one file or folder of text.")
    inputs = paths + local_files(listed(settings.source or ()))
    path = None if out is None else writable(out, inputs, how, _corpus(from_model), overwrite=overwrite)
    if from_model is None:
        sample = _sample(settings, paths, how) if paths else []
        trained, report = make_tokenizer(settings, sample), None
        warn(*about_repairs(settings, trained))
    else:
        trained, report = _distilled(from_model, settings, checked_shift(shift), paths, how)
    if trained.vocab_size < settings.expected_size:
        log.warning("The text gave only %s of the %s tokens.", f"{trained.vocab_size:,}", f"{settings.expected_size:,}")
    if path:
        write_text(path, trained.to_json())
    return Tokenizer(trained, report)


def _corpus(model: PathLike | None) -> list[Source]:
    """Return the files that a local model was trained on, which `out` must not replace."""
    if model is None:
        return []
    from hchunk.model.storage.folder import ModelFolder

    return ModelFolder(folder).sources() if (folder := local_model(*listed(model))) else []


def _sample(settings: TokenizerConfig, paths: list[str], how: Reading, context: int = DEFAULT_CONTEXT) -> list[bytes]:
    """Read the text, and draw the sample of its windows that a tokenizer trains on."""
    with Cache.temporary() as cache:
        store = read_store([Source.of(path, how) for path in paths], cache)
        sample = tokenizer_sample(settings, stored_windows(store.documents, context, cache))
    warn(*store.warnings)
    log.info("Making the tokenizer from %s bytes", f"{sum(map(len, sample)):,}")
    return sample


def _distilled(
    source: PathLike, settings: TokenizerConfig, shift: int | None, paths: list[str], how: Reading
) -> tuple[Subwords, "DistillationReport | None"]:
    if unused := sorted(settings.model_fields_set - set(DISTILLING_KEYS)):
        raise HchunkError(f"{unused[0]} does not apply to --from-model. Its keys are: {', '.join(DISTILLING_KEYS)}.")
    # These import torch.
    from hchunk.boundaries.distillation import distil
    from hchunk.integrations.hub import open_model
    from hchunk.runs.stored.text import own_text

    model = open_model(source)
    if not model.arm.chunker:
        raise HchunkError(f"{source}: this model has no chunker, so it has no chunks to distil.")
    if paths:
        sample = _sample(settings, paths, how, model.network.context)
    else:
        sample = tokenizer_sample(settings, own_text(*listed(source)))
    return distil(model, settings, list(filter(None, sample)), shift)
