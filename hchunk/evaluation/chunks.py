"""Finds the bytes that an H-Net's main network predicts first, and runs the H-Net without that network."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from hchunk.data.corpus.windows import Windows
from hchunk.evaluation.scoring import encoded_batches, inference, with_kernels
from hchunk.model.blocks.base import Linear
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.tokenizers import Ids

MEAN_BYTES = 2**16  # of the sample over which the main network's output is averaged


def main_starts(model: LanguageModel, windows: Windows, precision: str) -> Iterator[Ids]:
    """Yield, for each window, the offset of the first byte that each step of the main network predicts.

    Position t has read the units before t, and predicts the unit t.
    """
    model = with_kernels(model, precision)
    for batch in encoded_batches(model, windows):
        with inference(model, precision):
            stages = model.start_probabilities(batch)
        # Each window has a start symbol, so its last position predicts nothing.
        firsts, starts = np.cumsum([0, *(len(ids) + 1 for ids in batch[:-1])]), np.arange(len(stages[0]))
        for p in stages:
            starts = starts[(p > 0.5).cpu().numpy()]
        for ids, first, own in zip(batch, firsts, np.split(starts, starts.searchsorted(firsts[1:])), strict=True):
            yield model.tokenizer.starts(ids)[own[own < first + len(ids)] - first]


@contextmanager
def without_main(model: LanguageModel, windows: Windows, precision: str) -> Iterator[None]:
    """Replace the main network's output by its mean over a sample of `windows`, so that it says nothing of the text.

    Zeros would also take away the constant that the decoder has learned to expect. The chunks stay as they are.
    """
    network, sample = model.network, windows.sample(MEAN_BYTES + windows.context)
    *outer, stage = network.stages()
    with inference(model, precision):
        batches = (pack(batch).to(model.device) for batch in encoded_batches(model, sample))
        mean = torch.cat([stage.narrow(network.inner_states(ids, len(outer))[0]).float() for ids in batches]).mean(0)
    # A map with only a bias gives that constant. The CPU's kernels can run it, as they could not run a hook.
    with torch.random.fork_rng(devices=[]):
        constant = Linear(model.arm.width[-1], len(mean), zero=True, bias=True).to(network.head.weight)
    constant.bias = torch.nn.Parameter(mean.to(constant.weight))
    kept, is_as_built = (stage.narrow, network.built_shapes), network.shapes() == network.built_shapes
    try:
        stage.narrow = constant
        network.built_shapes = network.shapes() if is_as_built else {}
        yield
    finally:
        stage.narrow, network.built_shapes = kept
