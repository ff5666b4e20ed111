"""Delete this file once training/checkpoint.py imports these names from `hchunk.training.world`."""

from hchunk.training.world import placed_like as placed_like
from hchunk.training.world import whole as whole
