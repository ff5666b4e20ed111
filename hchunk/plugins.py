"""What a chunker, a block or an auxiliary loss of your own is made from. The names in `__all__` are public.

Subclass `Router`, `Rule`, `Chunker`, `Layer` or `AuxiliaryLoss`, and give the class a name with `hchunk.register`.
docs/extending.md is the guide. Shapes use T for a batch's positions, with its windows end to end, K for its chunks, D
for the width, and B for the rows of one step of generation.
"""

from hchunk.model.blocks.base import Layer, Linear, Shape
from hchunk.model.chunkers.base import Chunker, ChunkerSpec, Rule
from hchunk.model.chunkers.router import Router
from hchunk.model.plugins.parts import AuxiliaryLoss, LossSpec, Predictions
from hchunk.model.sequences import Chunks, Sequences

__all__ = ["AuxiliaryLoss", "Chunker", "Layer", "Router", "Rule"]
__all__ += ["ChunkerSpec", "Chunks", "Linear", "LossSpec", "Predictions", "Sequences", "Shape"]
