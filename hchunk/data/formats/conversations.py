"""A conversation, as chat data sets hold one: a list of turns, each with a role and its content."""

import json
from contextlib import suppress
from typing import Any

# Where a record that has no "text" may have its conversation.
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
BETWEEN_TURNS = "\n\n"
_CONTENT = ("content", "value", "text")


def conversation_text(turns: Any) -> str | None:
    """What the turns say, without their roles, since those are written differently by every chat template.

    It is None if this is no conversation. A table's cell may hold one as JSON.
    """
    if isinstance(turns, str | bytes):
        with suppress(ValueError, RecursionError):
            turns = json.loads(turns)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    if turns and not any(key in turn for turn in turns for key in _CONTENT):
        return None
    said = [_content(next((turn[key] for key in _CONTENT if turn.get(key) is not None), "")) for turn in turns]
    return None if None in said else BETWEEN_TURNS.join(filter(None, said))


def _content(content: Any) -> str | None:
    """A turn's content is a string, or a list of parts, of which images and calls of tools have no text."""
    if isinstance(content, list):
        texts = [part.get("text") or "" if isinstance(part, dict) else part for part in content]
        return "".join(texts) if all(isinstance(text, str) for text in texts) else None
    return content if isinstance(content, str) else None
