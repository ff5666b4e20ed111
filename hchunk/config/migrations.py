"""The defaults that have changed, with the values that stored runs began with."""

from collections.abc import Collection
from typing import Any

BEFORE_FORMAT_7 = {"detect": False}
BEFORE_FORMAT_8 = {"rules": 1, "holdout_groups": True, "holdout_test": False, "fasta": {"upper": False}}


def as_stored(data: Any) -> Any:
    """The `data` section of a stored run, which holds every key of its time, with the keys that it lacks."""
    return _over(BEFORE_FORMAT_7 | BEFORE_FORMAT_8, data)


def is_earlier(data: dict[str, Any]) -> bool:
    """Whether a `data` section that `as_stored` has filled in is that of a run from before format 8."""
    return data["rules"] == BEFORE_FORMAT_8["rules"]


def as_begun(tree: dict[str, Any], data: dict[str, Any], arms: Collection[str]) -> dict[str, Any]:
    """A config's tree, for a run from before format 8 that has these `arms` and this stored `data` section.

    The keys that the tree leaves out take their earlier defaults, and an outside tokenizer stays whole.
    """
    tree = _over({"data": BEFORE_FORMAT_8 | {"detect": data["detect"]}}, tree)
    if not isinstance(given := tree.get("arms"), dict):
        return tree
    whole = {name: _over({"tokenizer": {"cut_to": None}}, given[name]) for name in arms if _has_source(given.get(name))}
    return tree | {"arms": given | whole}


def _has_source(arm: Any) -> bool:
    return isinstance(arm, dict) and isinstance(arm.get("tokenizer"), dict) and bool(arm["tokenizer"].get("source"))


def _over(defaults: Any, given: Any) -> Any:
    if not (isinstance(defaults, dict) and isinstance(given, dict)):
        return given
    return defaults | {key: _over(defaults.get(key), value) for key, value in given.items()}
