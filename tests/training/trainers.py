"""A trainer of a tiny random model, and batches for it."""

import itertools
import random

import torch

from hchunk.config import TrainingConfig
from hchunk.data.corpus.token_ids import Encoded
from hchunk.training.paths.setup import Setup
from hchunk.training.trainer import Trainer
from hchunk.training.world import World
from tests.helpers import prose, random_model


def trainer(arm, device="cpu", *, training=None, path="reference", precision="float32"):
    setup = Setup(device_type=torch.device(device).type, path=path, precision=precision)
    return Trainer(random_model(**arm), TrainingConfig(**training or {}), World(torch.device(device)), setup)


def batches(model, count=5, shortest=1):
    for seed in itertools.count():
        sizes = random.Random(seed).choices(range(shortest, 97), k=count)
        texts = [prose(seed * 9 + number, 40).encode()[:size] for number, size in enumerate(sizes)]
        yield list(map(Encoded, sizes, model.tokenizer.encode(texts)))
