"""`without_nfc` lives in edits.py."""

from hchunk.tokenizers.edits import without_nfc

__all__ = ["without_nfc"]
