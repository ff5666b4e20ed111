"""The `config`, `overrides` and `data` of the public functions, as the command line would have given them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hchunk.config.data import SPLITS, Reading
from hchunk.config.loading import ConfigSource, Template, as_override, overridden, validate
from hchunk.data.sources.in_memory import Data, are_texts, as_sources
from hchunk.errors import ArgumentError
from hchunk.support.arguments import listed

Overrides = Mapping[str, Any] | Iterable[str]

SPLIT_KEYS = [f"data.{split}" for split in SPLITS]


def run_arguments(
    config: ConfigSource, overrides: Overrides, data: Data | None = None, *, swept: bool = False
) -> tuple[ConfigSource, list[str]]:
    """A config with no texts in it, and "KEY=VALUE" strings. If `swept`, a list in `overrides` holds a key's values."""
    # Any split may hold texts, and how to store those depends on the other keys. So the splits come last.
    of_config, of_overrides, of_data = {}, {}, _splits(data)
    if isinstance(config, Mapping) and isinstance(section := config.get("data"), Mapping):
        of_config = {split: section[split] for split in SPLITS if section.get(split) is not None}
        config = {**config, "data": {key: value for key, value in section.items() if key not in of_config}}
    written = [] if isinstance(overrides, Mapping) else listed(overrides)
    for key, value in _dotted(overrides) if isinstance(overrides, Mapping) else ():
        is_swept = swept and isinstance(value, list | tuple | range) and not (key in SPLIT_KEYS and _are_texts(value))
        if key in SPLIT_KEYS and value is not None and not is_swept:
            of_overrides[key] = value
        else:
            written.append(as_override(key, *(value if is_swept else [value])))
    if not (of_config or of_overrides or of_data):
        return config, written
    if twice := of_data.keys() & {*of_overrides, *(override.partition("=")[0] for override in written)}:
        raise ArgumentError(f"{min(twice)}: is given twice, in data and as an override.")
    how = _reading(config, written)
    if isinstance(config, Mapping) and of_config:
        sources = {split: as_sources(value, how, f"data.{split}") for split, value in of_config.items()}
        config = {**config, "data": config["data"] | sources}
    written += [as_override(key, as_sources(value, how, key)) for key, value in of_overrides.items()]
    for key, texts in of_data.items():
        name = f'data["{key.removeprefix("data.")}"]' if isinstance(data, Mapping) else "data"
        written.append(as_override(key, as_sources(texts, how, name, strings_are_texts=True)))
    return config, written


def _are_texts(values: Sequence[Any]) -> bool:
    """Else they are sources to sweep over, each of which may be a list."""
    return not any(isinstance(value, list | None) for value in values) and are_texts(values)


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested dicts change just the keys that they name. A source's own keys stay together."""
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and name not in SPLIT_KEYS:
            yield from _dotted(value, f"{name}.")
        else:
            yield name, value


def _splits(data: Data | None) -> dict[str, Any]:
    """By the config's key."""
    splits = data if isinstance(data, Mapping) else {"train": data}
    if unknown := [split for split in splits if split not in SPLITS]:
        raise ArgumentError(f'data: "{unknown[0]}" is not one of the splits {", ".join(SPLITS)}.')
    return {f"data.{split}": texts for split, texts in splits.items() if texts is not None}


def _reading(config: ConfigSource, overrides: list[str]) -> Reading:
    """The keys of the `data` section that say which fields to keep, and how much."""
    template = Template.read(config)
    section = overridden(template.tree, overrides).get("data")
    keys = {
        key: section[key] for key in ("field", "group", "max_bytes") if isinstance(section, dict) and key in section
    }
    return validate(Reading, keys, f"{template.name}: data")
