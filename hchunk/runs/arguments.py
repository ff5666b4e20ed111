"""Reads the `config`, `overrides` and `data` of the public functions, any of which may hold texts in place of paths."""

from collections.abc import Iterable, Mapping
from typing import Any

from hchunk.config.base import validate
from hchunk.config.data import SPLITS, Reading
from hchunk.config.resolve import ConfigSource, Draft
from hchunk.config.trees import Override, dotted, key_of, overridden
from hchunk.data.arguments import Data, as_sources
from hchunk.errors import ArgumentError
from hchunk.support.arguments import listed

Overrides = Mapping[str, Any] | Iterable[str]

SPLIT_KEYS = [f"data.{split}" for split in SPLITS]


def listed_overrides(overrides: Overrides) -> list[Override]:
    """A nested dict changes just the keys that it names. A source's own keys stay together."""
    return [*dotted(overrides, SPLIT_KEYS)] if isinstance(overrides, Mapping) else [*listed(overrides)]


def run_arguments(config: ConfigSource, overrides: Overrides, data: Data | None = None) -> tuple[Draft, list[Override]]:
    """Return the arguments of `resolve`. Texts are stored in the cache, and their paths take their place."""
    return with_sources(config, listed_overrides(overrides), data)


def with_sources(config: ConfigSource, overrides: list[Override], data: Data | None) -> tuple[Draft, list[Override]]:
    in_config, in_data = {}, _splits(data)
    if isinstance(config, Mapping) and isinstance(section := config.get("data"), Mapping):
        in_config = {split: section[split] for split in SPLITS if section.get(split) is not None}
        config = {**config, "data": {key: value for key, value in section.items() if key not in in_config}}
    if twice := in_data.keys() & set(map(key_of, overrides)):
        raise ArgumentError(f"{min(twice)}: is given twice, in data and as an override.")
    draft, others = Draft.read(config), [override for override in overrides if not _may_hold_texts(override)]

    def stored(value: Any, name: str, *, strings_are_texts: bool = False) -> Any:
        return as_sources(value, _reading(draft, others), name, strings_are_texts=strings_are_texts)

    if isinstance(config, Mapping) and in_config:
        sources = {split: stored(value, f"data.{split}") for split, value in in_config.items()}
        draft = Draft.read({**config, "data": config["data"] | sources})
    splits: list[Override] = [(one[0], stored(one[1], one[0])) for one in overrides if _may_hold_texts(one)]
    for key, texts in in_data.items():
        name = f'data["{key.removeprefix("data.")}"]' if isinstance(data, Mapping) else "data"
        splits.append((key, stored(texts, name, strings_are_texts=True)))
    return draft, others + splits


def _may_hold_texts(override: Override) -> bool:
    return not isinstance(override, str) and override[0] in SPLIT_KEYS and override[1] is not None


def _splits(data: Data | None) -> dict[str, Any]:
    """The texts of the argument `data`, by the config's key."""
    splits = data if isinstance(data, Mapping) else {"train": data}
    if unknown := [split for split in splits if split not in SPLITS]:
        raise ArgumentError(f'data: "{unknown[0]}" is not one of the splits {", ".join(SPLITS)}.')
    return {f"data.{split}": texts for split, texts in splits.items() if texts is not None}


def _reading(draft: Draft, overrides: list[Override]) -> Reading:
    """The keys of the `data` section that say which fields of a record to store, and how much."""
    section = overridden(draft.tree, (one for one in overrides if key_of(one).startswith("data"))).get("data")
    given = section if isinstance(section, dict) else {}
    keys = {key: given[key] for key in ("field", "group", "max_bytes") if key in given}
    return validate(Reading, keys, f"{draft.name}: data")
