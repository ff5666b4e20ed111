"""What trained models cost to serve: FLOPs, the time to read a prompt, the speed of generation, and the cache."""

import logging
import statistics
from dataclasses import replace
from itertools import product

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
from hchunk.runs.stored.contenders import find_contenders
from hchunk.runs.stored.models import Models
from hchunk.runs.stored.scored_text import EvalReading
from hchunk.runs.stored.text import held_out
from hchunk.support.arguments import PRECISIONS, one_of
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
    cache_bytes_per_kilobyte: float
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


def serving_costs(names: list[str], data: Data, reading: ReadingOptions, device: str, precision: str) -> Serving:
    """Measure each arm's first seed on the same prompts. The arguments are those of `benchmark`."""
    one_of(PRECISIONS, "precision", precision)
    contenders = find_contenders(names, chosen := pick_device(device))
    found, firsts = contenders.models, {arm: models[0] for arm, models in contenders.arms.items()}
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
    return rounds[0] | {key: statistics.median_low(one[key] for one in rounds if key in one) for key in rounds[0]}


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
        cache, stepper = sum(cache_bytes(model, prompt) for prompt in prompts), fastest_stepper(network)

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
        cache_bytes_per_kilobyte=1000 * cache / size,
        weight_bytes=sum(tensor.nbytes for tensor in network.state_dict().values()),
        cpu_kernels=isinstance(stepper, FusedStepper),
    )


def cache_bytes(model: LanguageModel, prompt: bytes) -> int:
    """Return the size of all that the model keeps to continue the prompt, with no spare capacity."""
    state = replace(DecodingState.empty(1, model.device), growth=1)
    prefill(model, model.tokenizer.encode([prompt]), state)
    return sum(tensor.nbytes for tensor in state.tensors.values())
