"""What a verdict can and cannot say about larger models: the models' sizes, how much they read, and xz's score."""

import lzma
from collections.abc import Iterable, Iterator

import numpy as np

from hchunk.data.corpus.windows import Windows
from hchunk.evaluation.results import Scale, Verdict
from hchunk.evaluation.scored_models import ScoredModels

# Longer text is sampled. This is the default dictionary, so a higher level of xz would do no better.
XZ_BYTES = 2**23
BYTES_PER_TOKEN = 4  # where no arm has a tokenizer
# Published comparisons of H-Nets with tokenizers start above this size, and this many tokens a parameter.
SMALL_PARAMETERS = 10_000_000
FEW_TOKENS_PER_PARAMETER = 10
MOSTLY_TABLES = 0.75

_xz_scores: dict[str, float] = {}  # by the text's hash, since every run of a sweep asks


def xz_bits_per_byte(windows: Windows) -> float:
    if windows.hash not in _xz_scores:
        text = b"".join(_xz_text(windows))
        _xz_scores[windows.hash] = 8 * len(lzma.compress(text)) / len(text)
    return _xz_scores[windows.hash]


def _xz_text(windows: Windows) -> Iterable[bytes]:
    """Copies of documents are left out, since xz gets them for nothing and a model does not."""
    if not len(copies := windows.in_copies(slice(None))):
        return windows if windows.total_bytes <= XZ_BYTES else windows.sample(XZ_BYTES)
    drawn = np.random.default_rng(0).permutation(np.delete(np.arange(len(windows)), copies))
    return windows.take(np.sort(drawn[windows.sizes[drawn].cumsum() <= XZ_BYTES]))


def scales(scored: ScoredModels, verdict: Verdict) -> dict[str, Scale]:
    """For each model and pool that hchunk trained. A byte model's text is counted in the first token model's tokens."""
    rates = {name: scored.tallies[name].bytes_per_unit for name in scored.token_models if name in scored.origins}
    found = {}
    for name in verdict.arms:
        if (first := scored.models_of(name)[0]) not in scored.origins:
            continue
        sizes, origins = scored.sizes[first], [scored.origins[model] for model in scored.models_of(name)]
        alike = (rate for model, rate in rates.items() if scored.origins[model].budget == origins[0].budget)
        rate = rates.get(first) or next(alike, BYTES_PER_TOKEN)
        found[name] = Scale(
            parameters=sizes.parameters,
            embedding_parameters=sizes.embedding_parameters,
            flops=float(np.mean([origin.flops for origin in origins])),
            tokens_per_parameter=float(np.mean([origin.bytes_trained for origin in origins])) / rate / sizes.parameters,
        )
    return found


def notes(scores: dict[str, float], scale: dict[str, Scale], xz: float) -> Iterator[str]:
    """Say how far the arms' `scores` carry over to large models. Unlike a warning, a note is no fault of the run."""
    read = {name: arm.tokens_per_parameter for name, arm in scale.items()}
    shares = {name: arm.embedding_parameters / arm.parameters for name, arm in scale.items()}
    if scale and (most := max(arm.parameters for arm in scale.values())) < SMALL_PARAMETERS:
        yield f"With at most {most / 1e6:.2f}M parameters, these models are too small to predict large ones."
    elif hungry := [f"{name} {tokens:.2g}" for name, tokens in read.items() if tokens < FEW_TOKENS_PER_PARAMETER]:
        yield (
            f"Some models read under {FEW_TOKENS_PER_PARAMETER} tokens a parameter ({', '.join(hungry)}). "
            "That is too little to predict models that are trained for long, and an H-Net tends to gain late."
        )
    if tables := [f"{name} {share:.0%}" for name, share in shares.items() if share > MOSTLY_TABLES]:
        yield (
            f"Most of some models' parameters are embeddings and n-gram tables ({', '.join(tables)}), "
            "so their scores say little about chunking."
        )
    if weak := [name for name, score in scores.items() if score >= xz]:
        beaten = "every model" if len(weak) == len(scores) > 1 else ", ".join(weak)
        yield f"xz, with no training, takes {xz:.3f} bits per byte on this text. That beats {beaten}."
