"""Compiles the model region by region. Blocks of one shape share their code, so depth adds no compile time."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType

import torch
import torch.fx.experimental._config as shapes
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hchunk.models.blocks import Block
from hchunk.models.embedding import Embedding
from hchunk.models.sequences import Sequences
from hchunk.models.stage import Stage
from hchunk.training.objective import Objective

REGIONS: dict[type[nn.Module], list[str]] = {
    Embedding: ["hashes"],
    Block: ["forward"],
    Stage: ["descend", "ascend"],
    Objective: ["loss"],
}


def compile_regions(objective: Objective) -> None:
    torch.compiler.reset()
    for module in objective.modules():
        for name in REGIONS.get(type(module), []):
            setattr(module, name, torch.compile(getattr(module, name), dynamic=True))


def checkpoint_activations(objective: Objective) -> None:
    """Call it before compiling. From outside, the second pass can pick other compiled code than the first did."""
    for module in objective.modules():
        if isinstance(module, Block):
            module.forward = MethodType(_recomputed, module)  # type: ignore[method-assign]


def _recomputed(block: Block, x: Tensor, sequences: Sequences) -> Tensor:
    return checkpoint(lambda x: Block.forward(block, x, sequences), x, use_reentrant=False, preserve_rng_state=False)


@contextmanager
def compiler_settings() -> Iterator[None]:
    # All kinds and widths of block share one `forward`, and so one limit. Floats would else become tensors on the CPU.
    # And a capacity that happens to equal a width or another capacity must not be compiled in as equal to it.
    with (
        torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield
