"""What a chunker, a block or an auxiliary loss of your own is made from. The names in `__all__` are public.

Subclass one of the first five, and give the class a name with `hchunk.register`. docs/extending.md is the guide.
"""

from hchunk.model.blocks.base import Layer, Linear, Shape
from hchunk.model.chunkers.base import Chunker, ChunkerSpec, Rule
from hchunk.model.chunkers.router import Router
from hchunk.model.plugins.parts import AuxiliaryLoss, LossSpec, Predictions
from hchunk.model.sequences import Chunks, Sequences

__all__ = ["AuxiliaryLoss", "Chunker", "Layer", "Router", "Rule"]
__all__ += ["ChunkerSpec", "Chunks", "Linear", "LossSpec", "Predictions", "Sequences", "Shape"]
