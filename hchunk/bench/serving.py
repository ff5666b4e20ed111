"""What trained models cost to serve: FLOPs, the time to read a prompt, the speed of generation, and the cache."""

import logging
import statistics
from dataclasses import replace
from itertools import product
from typing import Unpack

import numpy as np

from hchunk.bench.generation import MAX_WINDOW_BYTES, GenerationFigures, time_generation
from hchunk.data.arguments import Data, ReadingOptions, as_sources, given_keys
from hchunk.data.cache import Cache
from hchunk.data.corpus.store import read_store
from hchunk.data.corpus.windows import stored_windows
from hchunk.errors import HchunkError
from hchunk.evaluation.scoring import encoded_batches, score_batch
from hchunk.generation.batch import generating
from hchunk.generation.prediction import prefill
from hchunk.model.decoding import DecodingState
from hchunk.model.devices import Hardware, describe, pick_device
from hchunk.model.language_model import LanguageModel
from hchunk.model.stepping import FusedStepper, fastest_stepper
from hchunk.model.storage.folder import ModelFolder
from hchunk.report.display import view
from hchunk.report.views import serving_view
from hchunk.runs.stored.contenders import find_contenders
from hchunk.runs.stored.models import Models
from hchunk.runs.stored.scored_text import EvalReading
from hchunk.runs.stored.text import held_out
from hchunk.support.arguments import PRECISIONS, OneOrMore, listed, one_of, public
from hchunk.support.results import Versioned
from hchunk.support.warnings import collecting, warn
from hchunk.training.timing import repeat, timed

log = logging.getLogger("hchunk")

SAMPLE_BYTES = 2**15  # of prompts
ROUNDS = 3  # The arms take turns, so that a slow minute of the machine does not fall on one arm alone.
PROMPT_SECONDS = 0.5  # The prompts are read again and again for this long, after one pass of warming up.


class ServingFigures(GenerationFigures):
    """What one model costs to serve. A figure for a prompt is the mean over the prompts."""

    reads_tokens: bool
    bytes_per_unit: float
    forward_flops_per_byte: float
    prompt_ms: float
    cache_bytes: float  # after a prompt: attention's keys and values, and the other layers' states
    cache_bytes_per_kilobyte: float  # how fast the cache grows over a prompt's second half
    copying_bytes: float  # after a prompt: the hashes that speed up copying, which are no part of the cache
    weight_bytes: int
    cpu_kernels: bool  # whether the C++ kernels cover the model


class Serving(Versioned):
    """All the figures of `hchunk bench RUN_OR_MODEL`."""

    hardware: Hardware
    precision: str
    text: str
    prompts: int
    prompt_bytes: float  # their mean length
    arms: dict[str, ServingFigures]
    warnings: list[str]


view.register(Serving, serving_view)


@public
def serving_costs(
    models: OneOrMore,
    data: Data = (),
    *,
    device: str = "auto",
    precision: str = "float32",
    **reading: Unpack[ReadingOptions],
) -> Serving:
    """Measure what trained models cost to serve, all on the same prompts, as `hchunk bench RUN --json` does.

    Args:
        models: Run, model, sweep or study folders, or names on the Hub. Of an arm's seeds, the first is measured.
        data: The text to read, as for `evaluate`. The default is the runs' own held-out text.
        device, precision: As for `load`.
        **reading: How to read `data`, as for `evaluate`.

    Returns:
        For each of the `arms`, its `forward_flops_per_byte`, `prompt_ms`, `generated_per_second_1` and `_32`,
        `cache_bytes` and `cache_bytes_per_kilobyte`.

    Raises:
        HchunkError: A model or a text cannot be read.
    """
    one_of(PRECISIONS, "precision", precision)
    chosen = pick_device(device)
    contenders = find_contenders(listed(models), chosen)
    found, firsts = contenders.models, {arm: seeds[0] for arm, seeds in contenders.arms.items()}
    with collecting() as warnings:
        warn(*found.warnings)
        context = min(MAX_WINDOW_BYTES, *(found.configs[model].context for model in firsts.values()))
        text, prompts = _prompts(found, data, reading, context)
        rounds: dict[str, list[ServingFigures]] = {name: [] for name in firsts}
        for number, (name, model) in product(range(1, ROUNDS + 1), firsts.items()):
            log.info("Timing %s, round %d of %d", name, number, ROUNDS)
            rounds[name].append(measure(ModelFolder(found.folders[model]).load(chosen), prompts, precision))
        arms = {name: _medians(own) for name, own in rounds.items()}
        slow = [name for name, arm in arms.items() if not arm.cpu_kernels]
        if 0 < len(slow) < len(arms):
            warn(f"The CPU's kernels do not cover {', '.join(slow)}. For even times, set HCHUNK_KERNELS=reference.")
    return Serving(
        hardware=describe(chosen, fused=not slow),
        precision=precision,
        text=text,
        prompts=len(prompts),
        prompt_bytes=statistics.fmean(map(len, prompts)),
        arms=arms,
        warnings=warnings,
    )


def _medians(rounds: list[ServingFigures]) -> ServingFigures:
    """Take each figure's median. Only the times differ between rounds."""
    medians = {key: statistics.median_low(one[key] for one in rounds if key in one) for key in rounds[0]}
    return rounds[0].replace(**medians)


def _prompts(found: Models, data: Data, reading: ReadingOptions, context: int) -> tuple[str, list[bytes]]:
    """Return the text's name, and a sample of its windows."""
    how = EvalReading.of(given_keys(reading), found.origins.values())
    with Cache.temporary() as cache:
        if paths := as_sources(data, how.reading.model_copy(update={"group": None}), "data"):
            store = read_store([how.source(path) for path in paths], cache, needs_group=False)
            name, windows = "the given text", stored_windows(store.documents, context, cache)
            how.check(store, windows)
            warn(*store.warnings)
        elif found.local:
            how.refuse_without_data()
            windows, split = held_out({found.local[name]: found.origins[name] for name in found.local}, context, None)
            name = f"the {split} split"
        else:
            raise HchunkError(f"{next(iter(found.folders))}: has no held-out text on this machine. Give --data.")
        # A prompt must leave room in the window for the first new byte.
        return name, [text[: context - 1] for text in windows.sample(SAMPLE_BYTES)]


def measure(model: LanguageModel, prompts: list[bytes], precision: str) -> ServingFigures:
    """Count and time what the model does with the prompts."""
    network, size = model.network, sum(map(len, prompts))
    batches = (score_batch(model, batch, precision)[1] for batch in encoded_batches(model, prompts))
    levels = [np.concatenate(lengths) for lengths in zip(*batches, strict=True)]
    flops = network.training_flops(levels) / 3 - sum(loss.flops(levels[0]) for loss in network.losses)
    with generating(model, precision):
        cache, copying = np.sum([state_bytes(model, prompt) for prompt in prompts], axis=0).tolist()
        # A sliding window or a recurrent state stops growing, so the cache is not in proportion to the prompt.
        halves = [prompt[: len(prompt) // 2] for prompt in prompts]
        growth = cache - sum(state_bytes(model, half)[0] for half in halves)
        stepper = fastest_stepper(network)

        def read() -> None:
            for prompt in prompts:
                prefill(model, model.tokenizer.encode([prompt]), DecodingState.empty(1, model.device), stepper)

        read()
        seconds = statistics.median(repeat(lambda: timed(read, model.device)[0], PROMPT_SECONDS))
    return ServingFigures(
        **time_generation(model, prompts, max(map(len, prompts)), precision),
        reads_tokens=bool(model.arm.tokenizer),
        bytes_per_unit=size / int(levels[-1].sum()),
        forward_flops_per_byte=flops / size,
        prompt_ms=1000 * seconds / len(prompts),
        cache_bytes=cache / len(prompts),
        cache_bytes_per_kilobyte=1000 * growth / (size - sum(map(len, halves))),
        copying_bytes=copying / len(prompts),
        weight_bytes=sum(tensor.nbytes for tensor in network.state_dict().values()),
        cpu_kernels=isinstance(stepper, FusedStepper),
    )


def state_bytes(model: LanguageModel, prompt: bytes) -> tuple[int, int]:
    """Return the sizes of the cache and of the copier's state after a prompt, with no spare capacity.

    The copier keeps hashes that the text alone determines. In a small byte model they outweigh the keys and values.
    """
    state = replace(DecodingState.empty(1, model.device), growth=1)
    prefill(model, model.tokenizer.encode([prompt]), state)
    cache = copying = 0
    for key, tensor in state.tensors.items():
        owner = key[0] if isinstance(key, tuple) else key
        if owner is model.network.copier:
            copying += tensor.nbytes
        else:
            cache += tensor.nbytes
    return cache, copying
