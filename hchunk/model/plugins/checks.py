"""Check that a plug-in reads only the past of its own window, states its FLOPs, and can be saved whole.

Each plug-in runs by itself, on the ids of real text and on random hidden states. To find a look ahead, a window is cut
at many places, and what follows the cut is changed: the output before the cut must stay the same.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import cycle
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hchunk.errors import HchunkError, naming
from hchunk.model.chunkers.base import Chunker, Rule
from hchunk.model.devices import seeded
from hchunk.model.network import Network
from hchunk.model.plugins import registry
from hchunk.model.plugins.parts import AuxiliaryLoss, NetworkPart, Predictions
from hchunk.model.sequences import START, Sequences
from hchunk.tokenizers import Ids

MAX_LENGTH = 2048  # the most positions in a trial window
SHORT = 48  # the most positions before a cut, in a short window
AFTER_CUT = 8  # positions after a cut
MAX_CUTS = 256  # before distinct units, and again after a rule's starts
RANDOM_CUTS = 64
SEARCHED = 65_536  # how many units of the text are searched for a rule's starts
ROUNDING = 1e-4  # Outputs count as equal within this share of the largest one.
FLOPS_TOLERANCE = 0.02
KEEP_STATE = "Keep its state in parameters, submodules and persistent buffers."

# The FLOPs of the products that torch's counter leaves out, from the shapes of their arguments.
UNCOUNTED: dict[object, Callable[..., int]] = {
    torch.ops.aten.mv: lambda matrix, *_, **__: 2 * matrix[0] * matrix[1],
    torch.ops.aten.dot: lambda vector, *_, **__: 2 * vector[0],
    torch.ops.aten._trilinear: lambda rows, weight, *_, **__: 2 * rows[0] * weight.numel(),
}


class Inputs(NamedTuple):
    """The hidden states and ids of one or more windows, end to end."""

    x: Tensor  # [T, D]
    ids: Tensor  # [T]

    @property
    def sequences(self) -> Sequences:
        return Sequences.of(self.ids, self.ids == START, len(self.ids))

    def first(self, count: int) -> "Inputs":
        return Inputs(self.x[:count], self.ids[:count])

    def then(self, more: "Inputs") -> "Inputs":
        return Inputs(torch.cat([self.x, more.x]), torch.cat([self.ids, more.ids]))


class PluginTrial:
    """One plug-in, with the text that it is tried on."""

    def __init__(self, part: NetworkPart, network: Network, sample: list[Ids]) -> None:
        text = np.concatenate(sample).astype(np.int64)
        self.part, self.network = part, network
        self.length = min(network.longest, MAX_LENGTH)
        self.text = torch.from_numpy(np.resize(text, max(len(text), 2 * MAX_LENGTH)))
        self.buffers = {name: buffer.clone() for name, buffer in part.named_buffers()}

    def window(self, start: int, length: int) -> Inputs:
        """Return a window of the text from `start`, with random hidden states."""
        ids = torch.cat([torch.tensor([START]), self.text[start : start + length - 1]])
        return Inputs(torch.randn(len(ids), self.part.width), ids)

    def output(self, inputs: Inputs, training: bool = False, seed: int = 0) -> Tensor:
        """Reset the plug-in's buffers to their first values, and return its output."""
        for name, first in self.buffers.items():
            if (buffer := self.part.get_buffer(name)).shape == first.shape:  # A buffer that has grown is a cache.
                buffer.copy_(first)
        with seeded(seed):
            return output_of(self.part.train(training), inputs)

    def counted_flops(self, length: int) -> int:
        """Return the FLOPs that torch counts in one window's forward pass in training, with the plug-in's losses."""
        inputs = self.window(0, length)
        # The counter does not know a CPU's fused attention and recurrent layers.
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
            FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter,
        ):
            self._train_once(inputs.x, inputs.sequences)
        return counter.get_total_flops()

    def _train_once(self, x: Tensor, sequences: Sequences) -> None:
        part, terms = self.part.train(), {}
        if isinstance(part, Chunker):
            if not isinstance(terms := part.losses(part.chunks(x, sequences), torch.randn(len(x))), dict):
                raise HchunkError(f"its losses must be a dict from names to tensors, not {type(terms).__name__}.")
        elif isinstance(part, AuxiliaryLoss):
            stages = self.network.expected_chunks(sequences)
            logits = torch.randn(len(x), self.network.head.out_features)
            terms = {part.registered_as: part(Predictions(x, logits, self.text[: len(x)], sequences, stages))}
        else:
            part(x, sequences)
        for name, term in terms.items():
            _require_shape(f'its loss "{name}"', term, x.shape[:1])


def output_of(part: NetworkPart, inputs: Inputs) -> Tensor:
    """Return a block's output, [T, D], or a chunker's probabilities, [T]. Raise if they are malformed."""
    x, sequences = inputs.x, inputs.sequences
    output = part(x.clone(), sequences)
    if not isinstance(part, Chunker):
        if _require_shape("its output", output, x.shape).dtype == torch.float64:
            raise HchunkError("its output is float64. Convert it to the type of its input.")
        return output
    p = part.probability(output.float(), sequences.position) if isinstance(output, Tensor) else output
    p = part.forced(_require_shape("its output", p, x.shape[:1]), sequences.position)
    if ((p < 0) | (p > 1)).any():
        raise HchunkError("its output must be booleans, or probabilities from 0 to 1.")
    return p


def _require_shape(subject: str, value: object, shape: torch.Size) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise HchunkError(f"for {shape[0]} positions, {subject} must be a tensor of shape {list(shape)}, not {found}.")
    return value


class _NotFinite(HchunkError):
    """An output is NaN or infinite, which would hide what it depends on."""


def check_plugins(network: Network, sample: list[Ids]) -> list[str]:
    """Try each plug-in of an untrained network on the CPU, with `sample` as its text.

    Return warnings. Raise `HchunkError` for a fault that would give a wrong result.
    """
    distinct = {(part.registered_as, part.width, getattr(part, "level", 0)): part for part in _plugins(network)}
    warnings: list[str] = []
    for part in distinct.values():
        with _checking(part.title):
            _check_untied(part)
            trial = PluginTrial(copy.deepcopy(part), network, sample)
            # An auxiliary loss is given the targets, and takes no part in a score.
            if not isinstance(part, AuxiliaryLoss):
                _check_causal_with_noise(trial)
                _check_saved(trial.part, trial)
            warnings += [f"{part.title} {warning}" for warning in _check_flops(trial)]
    return list(dict.fromkeys(warnings))


def check_trained_plugins(network: Network, sample: list[Ids]) -> None:
    """Try the plug-ins again with their trained weights, which can open a leak or reveal unsaved state."""
    for part in _plugins(network):
        if not isinstance(part, AuxiliaryLoss):
            with _checking(f"after training, {part.title}"):
                trial = PluginTrial(_reloaded(part), network, sample)
                _check_causal(trial)
                _check_saved(part, trial, network.head.weight.device)


def _plugins(network: Network) -> Iterator[NetworkPart]:
    parts = (module for module in network.modules() if isinstance(module, NetworkPart))
    return (part for part in parts if part.registered_as and registry.is_plugin(type(part)))


@contextmanager
def _checking(subject: str) -> Iterator[None]:
    with naming(subject), seeded(0), torch.no_grad():
        yield


def _check_causal_with_noise(trial: PluginTrial) -> None:
    """Check causality with noise on the weights, since a weight that starts at zero would hide a leak.

    Some weights must stay positive. If the output is not finite, try positive noise, and then none.
    """
    weights = {weight: weight.clone() for weight in trial.part.parameters()}
    for positive in (False, True):
        for weight, first in weights.items():
            noise = torch.randn_like(weight) * max(weight.shape[-1:], default=1) ** -0.5
            weight.copy_(first + (noise.abs() / 10 if positive else noise))
        with suppress(_NotFinite):
            return _check_causal(trial)
    for weight, first in weights.items():
        weight.copy_(first)
    return _check_causal(trial)


def _check_causal(trial: PluginTrial) -> None:
    window, other = trial.window(0, min(SHORT, trial.length)), trial.window(SHORT, min(SHORT, trial.length) - 3)
    alone = _require_finite(trial.output(window))
    if _differ(alone, trial.output(window, seed=1)):
        raise HchunkError("it draws random numbers outside training. Draw them only if self.training is true.")
    if _differ(_require_finite(trial.output(window, training=True)), trial.output(window, training=True)):
        raise HchunkError(f"one input and seed give it two outputs. Draw random numbers from torch. {KEEP_STATE}")
    for inputs, cut in _cuts(trial):
        _check_cut(trial, inputs, cut)
    if _differ(alone, trial.output(other.then(window).then(other))[len(other.x) :][: len(alone)]):
        raise HchunkError(
            "its output depends on the other windows of a batch. They lie end to end, so use sequences.earlier or "
            "sequences.position to start afresh in each."
        )
    if _differ(alone, output_of(trial.part, window)):
        raise HchunkError("it learns from the text that it scores. Change its state only if self.training is true.")


def _cuts(trial: PluginTrial) -> Iterator[tuple[Inputs, int]]:
    """Yield windows, each with a place to cut. Each distinct unit follows a cut, since a leak may need a rare one."""
    text, longest = trial.text[SHORT:-AFTER_CUT].numpy(), min(SHORT, trial.length - 1)
    places = [*np.unique(text, return_index=True)[1][:MAX_CUTS], *torch.randint(len(text), (RANDOM_CUTS,)).tolist()]
    for place, cut in zip(places, cycle(range(1, longest + 1))):
        yield trial.window(SHORT + place - cut + 1, min(cut + AFTER_CUT, trial.length)), cut
    for cut in (trial.length // 2 + 1, trial.length - 1):
        yield trial.window(0, trial.length), cut
    if isinstance(trial.part, Rule):
        yield from _cuts_after_starts(trial)


def _cuts_after_starts(trial: PluginTrial) -> Iterator[tuple[Inputs, int]]:
    """Yield cuts right after a rule's starts, one for each pair of units there, as a leak may need a rare phrase."""
    seen: set[tuple[int, ...]] = set()
    for start in range(0, min(len(trial.text), SEARCHED), trial.length):
        window = trial.window(start, trial.length)
        for at in (trial.output(window)[1:-1] > 0.5).nonzero()[:, 0].tolist():
            if len(seen) < MAX_CUTS and (pair := tuple(window.ids[at : at + 2].tolist())) not in seen:
                seen.add(pair)
                yield window.first(at + 2 + AFTER_CUT), at + 2


def _check_cut(trial: PluginTrial, inputs: Inputs, cut: int) -> None:
    """Raise if the output before the cut changes when the rest is dropped, made random, or made a repetition."""
    (x, ids), kept = inputs, inputs.first(cut)
    different = Inputs(10 * torch.randn_like(x[cut:]), torch.randint_like(ids[cut:], trial.network.head.out_features))
    repeated = Inputs(x[cut - 1].expand_as(x[cut:]), ids[cut - 1].clamp(min=0).expand_as(ids[cut:]))
    # In training, only inputs of one shape draw the same random numbers.
    for training, variants in (
        (False, [kept.then(different), kept.then(repeated), kept]),
        (True, [kept.then(different)]),
    ):
        before = _require_finite(trial.output(inputs, training)[:cut])
        if any(_differ(before, trial.output(variant, training)[:cut]) for variant in variants):
            raise HchunkError(
                f"it looks ahead{' in training' * training}: its output before position {cut} changes with the "
                "input from there on. A model that sees the future gets a score that is too good."
            )


def _check_flops(trial: PluginTrial) -> Iterator[str]:
    """Raise if the plug-in states fewer FLOPs than torch counts. Yield a warning if it states more."""
    half = trial.length // 2
    counted, for_half = trial.counted_flops(2 * half), trial.counted_flops(half)
    # The counter charges a product over all pairs of positions in full. Half of them are masked in a causal one.
    least = counted - max(0, counted - 2 * for_half)
    stated = _stated_flops(trial.part, 2 * half)
    figures = f"states {stated:,.0f} FLOPs for a window of {2 * half:,} positions, and torch counts {counted:,}."
    if not stated >= least * (1 - FLOPS_TOLERANCE):
        raise HchunkError(f"it {figures} The arm would get more compute than the others: correct its flops method.")
    lengths = half, 2 * half, half // 2
    together, apart = _stated_flops(trial.part, *lengths), sum(_stated_flops(trial.part, length) for length in lengths)
    if abs(together - apart) > FLOPS_TOLERANCE * apart:
        raise HchunkError(
            f"it states {together:,.0f} FLOPs for three windows, but {apart:,.0f} for them one by one. "
            "Its flops method must sum over all the lengths."
        )
    if stated > counted * (1 + FLOPS_TOLERANCE):
        yield f"{figures} Unless it has products that torch cannot see, the arm gets less compute than the others."


def _stated_flops(part: NetworkPart, *lengths: int) -> float:
    flops: object = part.flops(np.array(lengths))
    if not isinstance(flops, Real):
        raise HchunkError(f"its flops method must return one number, not {type(flops).__name__}.")
    return float(flops)


def _check_untied(part: NetworkPart) -> None:
    names: dict[int, str] = {}
    for name, tensor in part.state_dict().items():
        if tensor.numel() and (first := names.setdefault(tensor.untyped_storage().data_ptr(), name)) != name:
            raise HchunkError(f"{first} and {name} share memory, so they cannot be saved. Keep it under one name.")


def _reloaded(part: NetworkPart) -> NetworkPart:
    """Return a new copy of the plug-in, as saving and loading would make it."""
    loaded = part.build_again()
    try:
        loaded.load_state_dict(part.state_dict())
    except RuntimeError as error:
        raise HchunkError(f"it cannot be saved and loaded ({str(error).splitlines()[1].strip()}).") from error
    return loaded


def _check_saved(part: NetworkPart, trial: PluginTrial, device: torch.device | str = "cpu") -> None:
    inputs = Inputs(*(tensor.to(device) for tensor in trial.window(0, trial.length)))
    if _differ(output_of(part.eval(), inputs), output_of(_reloaded(part).to(device).eval(), inputs)):
        raise HchunkError(f"saved and loaded, it gives another output, so another model would be scored. {KEEP_STATE}")


def _require_finite(output: Tensor) -> Tensor:
    if not output.isfinite().all():
        raise _NotFinite("its output is not finite.")
    return output


def _differ(one: Tensor, other: Tensor) -> bool:
    return not torch.allclose(one.float(), other.float(), rtol=0, atol=ROUNDING * float(one.nan_to_num().abs().max()))
