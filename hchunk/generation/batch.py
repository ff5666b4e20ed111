"""Continue a batch of prompts, one byte or token at each step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from hchunk.evaluation.scoring import inference
from hchunk.generation.prediction import (
    Settings,
    TokenPrefix,
    choose,
    prefill,
    prefix_log_probabilities,
    token_prefixes,
    window,
)
from hchunk.model.decoding import DecodingState
from hchunk.model.devices import explaining_failures
from hchunk.model.language_model import LanguageModel
from hchunk.model.stepping import Stepper, fastest_stepper


@dataclass
class Continuation:
    """The bytes that have been generated for one prompt. It ends at a stop string or at `max_bytes`."""

    settings: Settings
    text: bytearray = field(default_factory=bytearray)
    # For each byte, how many stages start a chunk there. A token's start counts as 1.
    stages: list[int] = field(default_factory=list)
    stopped: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.text) == self.settings.max_bytes

    @property
    def settled(self) -> int:
        """The length of the text without any ending that could still grow into a stop string."""
        stops = () if self.done else self.settings.stop
        begun = (
            size for stop in stops for size in range(1, len(stop))[: len(self.text)] if self.text.endswith(stop[:size])
        )
        return len(self.text) - max(begun, default=0)

    def add(self, unit: bytes, stages: int) -> None:
        """Append a unit byte by byte, so that a stop string or the limit can end the text inside a token."""
        for at, value in enumerate(unit):
            if self.done:
                return
            self.text.append(value)
            self.stages.append(0 if at else stages)
            if size := max((len(stop) for stop in self.settings.stop if self.text.endswith(stop)), default=0):
                del self.text[-size:], self.stages[-size:]
                self.stopped = True


@dataclass
class _Row:
    """A prompt that is still generating."""

    new: Continuation
    random: np.random.Generator
    window: bytes  # the text that the model has read
    stale: bool = True  # whether the decoding state has yet to be filled from the window
    last: bytes = b""  # the last byte of the tokens so far, which can be a prefix space
    overlap: int = 0  # how many bytes of the next token the window holds already


class Generation:
    """A batch of prompts that are being continued. Call `advance` until `done`, and read `continuations`."""

    def __init__(self, model: LanguageModel, prompts: Sequence[bytes], settings: Settings, first: int = 0) -> None:
        """The prompts are numbered from `first`. A prompt's random draws depend only on the seed and its number."""
        self.model, self.settings = model, settings
        self.continuations = [Continuation(settings) for _ in prompts]
        self._rows = [
            _Row(new, np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=[number])), prompt)
            for number, (new, prompt) in enumerate(zip(self.continuations, prompts, strict=True), first)
            if not new.done
        ]
        self._state = DecodingState.empty(len(self._rows), model.device)
        self._logits = torch.zeros(len(self._rows), model.tokenizer.vocab_size, device=model.device)
        self._mute = torch.from_numpy(model.tokenizer.mute).to(model.device)

    @property
    def done(self) -> bool:
        return not self._rows

    @cached_property
    def _stepper(self) -> Stepper:
        """The stepper is chosen at its first use, since the choice depends on `generating`."""
        return fastest_stepper(self.model.network)

    def advance(self) -> None:
        """Add one unit to every unfinished row."""
        if stale := [at for at, row in enumerate(self._rows) if row.stale]:
            self._refill(stale)
        draws = [row.random.random() for row in self._rows]
        units = choose(self._logits.index_fill_(1, self._mute, -torch.inf), draws, self.settings)
        # Only reading a byte shows whether it starts a chunk.
        self._logits, stages = self._stepper.advance(torch.tensor(units, device=self.model.device), self._state)
        for row, unit, count in zip(self._rows, units, stages.tolist(), strict=True):
            self._append(row, unit, count)
        if len(left := [at for at, row in enumerate(self._rows) if not row.new.done]) < len(self._rows):
            self._rows = [self._rows[at] for at in left]
            self._state, self._logits = self._state.copy(left), self._logits[left]

    def _refill(self, stale: list[int]) -> None:
        """Fill the decoding state of these rows from their windows, and set the logits of their next unit."""
        model, chosen = self.model, []
        prefixes_of = cache(self._prefixes)  # Rows with the same window share the work.
        for row in (self._rows[at] for at in stale):
            row.window = window(row.window, model.network.context)
            prefixes, log_p = prefixes_of(row.window)
            prefix = prefixes[0]
            if log_p is not None:  # Token healing: draw one of the token prefixes. `advance` draws its last token.
                prefix = prefixes[choose(log_p, [row.random.random()], self.settings)[0]]
            row.stale, row.overlap = False, prefix.overlap
            row.last = model.tokenizer.pieces[prefix.ids[-1]][-1:] if len(prefix.ids) else b""
            chosen.append(prefix)
        part = self._state.part(torch.tensor(stale, device=model.device))
        logits = prefill(model, [prefix.ids for prefix in chosen], part, self._stepper)
        for at, prefix, row_logits in zip(stale, chosen, logits, strict=True):
            tokens = torch.from_numpy(prefix.tokens).to(model.device)
            self._logits[at].fill_(-torch.inf)[tokens] = row_logits[tokens]

    def _prefixes(self, text: bytes) -> tuple[list[TokenPrefix], Tensor | None]:
        """The text's token prefixes, with their log probabilities if there is a choice.

        Each is summed over its last tokens. Otherwise a low temperature would favour " their" over " the" and a next
        word, merely because that is one token and not two.
        """
        prefixes = token_prefixes(self.model.tokenizer, text)
        if len(prefixes) <= 1:
            return prefixes, None
        log_p = prefix_log_probabilities(self.model, self._stepper, prefixes)
        by_prefix = log_p.split([len(prefix.tokens) for prefix in prefixes])
        return prefixes, torch.stack([own.logsumexp(0) for own in by_prefix])[None]

    def _append(self, row: _Row, unit: int, stages: int) -> None:
        """Add a unit's bytes to a row, less any prefix space and any bytes that the window already holds."""
        codec = self.model.tokenizer
        piece = codec.pieces[unit]
        known, text = (codec.prefix.after(row.last, part) for part in (piece[: row.overlap], piece))
        new = text[len(known) :]
        if self.model.arm.layout.stages:  # A router decides once it has read a character's last byte.
            row.new.add(new[:-1], 0)
            row.new.add(new[-1:], stages)
        else:
            row.new.add(new, int(bool(row.window) and not known))
        row.window += new
        row.last, row.overlap, row.stale = piece[-1:], 0, len(row.window) >= self.model.network.context


@contextmanager
def generating(model: LanguageModel, precision: str) -> Iterator[None]:
    """Enter inference at this precision, and explain any failure of the device."""
    advice = "Try a smaller batch_size, or --device cpu.", "HCHUNK_KERNELS=reference in the environment"
    # Inference mode makes each of a step's many small operations cheaper, but autocast then keeps no cast weights.
    mode = torch.inference_mode() if precision == "float32" else nullcontext()
    with inference(model, precision), explaining_failures("Generating", *advice), mode:
        yield


def generate(model: LanguageModel, prompts: Sequence[bytes], settings: Settings, precision: str) -> list[bytes]:
    """Return the new bytes for each prompt."""
    texts = []
    with generating(model, precision):
        for first in range(0, len(prompts), settings.batch_size):
            batch = Generation(model, prompts[first : first + settings.batch_size], settings, first)
            while not batch.done:
                batch.advance()
            texts += [bytes(new.text) for new in batch.continuations]
    return texts


def stream(model: LanguageModel, prompt: bytes, settings: Settings, precision: str) -> Iterator[tuple[int, int]]:
    """Yield each new byte, with the number of stages that start a chunk there.

    A byte is held back while it could still be part of a stop string.
    """
    batch, given = Generation(model, [prompt], settings), 0
    (new,) = batch.continuations
    while not batch.done:
        with generating(model, precision):  # The caller's code must not run in inference mode, so no yield here.
            batch.advance()
        settled = new.settled
        yield from zip(new.text[given:settled], new.stages[given:settled], strict=True)
        given = settled
