"""These now live in windows.py. Delete this file once its importers name that module."""

from hchunk.data.corpus.windows import character_front, character_starts, cut

__all__ = ["character_front", "character_starts", "cut"]
