import pytest
import torch

from hchunk.kernels.attention import banded
from hchunk.model.blocks import attention
from hchunk.training.trainer import Trainer
from tests.training.tape import TapeRecorder
from tests.training.trainers import trainer


@pytest.fixture
def fixed(monkeypatch):
    """Builds trainers that take the compiled path's fixed capacities, but compile nothing."""
    monkeypatch.setattr(torch, "compile", lambda function, **keys: function)
    return lambda *arguments, **keys: trainer(*arguments, path="compiled", **keys)


@pytest.fixture
def taped(fixed, monkeypatch):
    """As `fixed`, with tapes in place of CUDA graphs."""
    monkeypatch.setattr(Trainer, "_recorder", lambda self: TapeRecorder() if self.setup.compiled else None)
    # The plain loop over sequences reads their lengths.
    monkeypatch.setattr(
        attention, "attend", lambda q, k, v, _, position, longest, window: banded(q, k, v, position, window or longest)
    )
    return fixed
