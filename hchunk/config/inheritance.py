"""An arm that an override adds is the config's own arm of its kind, with the keys that the override gives."""

from collections.abc import Collection
from typing import Any

from hchunk.config.arm import BY_LEVEL
from hchunk.config.layout import stages_in
from hchunk.config.recipes import RATE_FOLLOWS_TEXT
from hchunk.config.tokenizer import keys_of

Arm = dict[str, Any]


def with_inherited(written: dict[str, Any], changed: dict[str, Any], exempt: Collection[str]) -> dict[str, Any]:
    """The tree `changed`, which overrides have made of the tree `written`, with what its arms inherit.

    Beside a table of `sizes` an arm is only a few keys, so one that an override replaces whole inherits too.
    """
    if not all(isinstance(tree.get("arms"), dict) for tree in (written, changed)):
        return changed
    own, arms = {name: arm for name, arm in written["arms"].items() if isinstance(arm, dict)}, dict(changed["arms"])
    for name, arm in arms.items():
        if not isinstance(arm, dict) or name in exempt:
            continue
        alike = [other for other, keys in own.items() if _reads_tokens(keys) == _reads_tokens(arm)]
        if name in alike and "sizes" in written:
            arms[name] = _fitting(own[name], arm) | arm
        elif alike and (name not in own or "sizes" in written):
            arms[name] = merged(_fitting(own[alike[0]], arm), arm)
    return changed | {"arms": arms}


def _reads_tokens(arm: Arm) -> bool:
    return arm.get("tokenizer") is not None


def _fitting(parent: Arm, arm: Arm) -> Arm:
    """The parent's keys, less those that cannot go with the arm's own layout, chunker or tokenizer."""
    keys, stages = dict(parent), stages_in(arm.get("layout"))
    if "start_from" in arm and "layout" not in arm:  # It inherits from that model.
        return {}
    if "layout" in arm and stages != stages_in(parent.get("layout")):
        by_level = ["width", "heads", "mlp_width", "level_multipliers"]
        by_level += [key for key in BY_LEVEL if isinstance(parent.get(key), list)]
        keys = {key: value for key, value in keys.items() if key not in by_level and (stages or key != "chunker")}
    if isinstance(tokenizer := arm.get("tokenizer"), dict) and isinstance(keys.get("tokenizer"), dict):
        known = keys_of(tokenizer if "kind" in tokenizer else keys["tokenizer"] | tokenizer)
        known -= {"vocab_size"} if "cut_to" in tokenizer and tokenizer.get("source") else set()
        keys["tokenizer"] = {key: value for key, value in keys["tokenizer"].items() if key in known}
    if isinstance(chunker := arm.get("chunker"), dict) and isinstance(keys.get("chunker"), dict):
        unfit = {"entropy_model"} if "kind" in chunker else set()
        unfit |= {"bytes_per_chunk"} if chunker.get("kind") in RATE_FOLLOWS_TEXT else set()
        keys["chunker"] = {key: value for key, value in keys["chunker"].items() if key not in unfit}
    return keys


def merged(inherited: Arm, own: Arm, sections: Collection[str] = ("tokenizer", "chunker", "training")) -> Arm:
    """The `sections` change key by key. Any other key of the arm's own replaces what it inherits."""
    both = (key for key in sections if all(isinstance(arm.get(key), dict) for arm in (inherited, own)))
    return inherited | own | {key: inherited[key] | own[key] for key in both}
