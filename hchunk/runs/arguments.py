"""The `config`, `overrides` and `data` of the public functions, as the command line would have given them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hchunk.arguments import listed
from hchunk.config.data import SPLITS, Reading
from hchunk.config.loading import ConfigSource, Template, as_override, overridden, validate
from hchunk.data.in_memory import Data, as_sources
from hchunk.errors import ArgumentError

Overrides = Mapping[str, Any] | Iterable[str]


def run_arguments(
    config: ConfigSource, overrides: Overrides, data: Data | None = None, *, swept: bool = False
) -> tuple[ConfigSource, list[str]]:
    """A config with no texts in it, and "KEY=VALUE" strings. If `swept`, a list in `overrides` holds a key's values."""
    splits: dict[str, tuple[str, Any]] = {}  # for each split that may hold texts, its name and its value
    if isinstance(config, Mapping) and isinstance(section := config.get("data"), Mapping):
        splits |= {split: (f"data.{split}", section[split]) for split in SPLITS if section.get(split) is not None}
        config = {**config, "data": {key: value for key, value in section.items() if key not in splits}}
    of_config, written = dict(splits), [] if isinstance(overrides, Mapping) else listed(overrides)
    for key, value in _dotted(overrides) if isinstance(overrides, Mapping) else ():
        is_swept = swept and isinstance(value, list | tuple | range)
        if (split := key.removeprefix("data.")) in SPLITS and key != split and value is not None and not is_swept:
            splits[split] = key, value
        else:
            written.append(as_override(key, *(value if is_swept else [value])))
    splits |= _splits(data)
    if not splits:
        return config, written
    how = _reading(config, written)
    sources = {
        split: as_sources(value, how, name, strings_are_texts=not name.startswith("data."))
        for split, (name, value) in splits.items()
    }
    if isinstance(config, Mapping):
        own = {split: sources.pop(split) for split in of_config if splits[split] is of_config[split]}
        config = {**config, "data": {**config["data"], **own}} if own else config
    given = {override.partition("=")[0] for override in written}
    if twice := next((split for split in sources if f"data.{split}" in given), None):
        raise ArgumentError(f"data.{twice}: is given twice, in data and as an override.")
    return config, [*written, *(as_override(f"data.{split}", paths) for split, paths in sources.items())]


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested dicts change just the keys that they name. A source's own keys stay together."""
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and name not in (f"data.{split}" for split in SPLITS):
            yield from _dotted(value, f"{name}.")
        else:
            yield name, value


def _splits(data: Data | None) -> dict[str, tuple[str, Any]]:
    if not isinstance(data, Mapping):
        return {} if data is None else {"train": ("data", data)}
    if unknown := [split for split in data if split not in SPLITS]:
        raise ArgumentError(f'data: "{unknown[0]}" is not one of the splits {", ".join(SPLITS)}.')
    return {str(split): (f'data["{split}"]', texts) for split, texts in data.items() if texts is not None}


def _reading(config: ConfigSource, overrides: list[str]) -> Reading:
    """The keys of the `data` section that say which fields to keep, and how much."""
    template = Template.read(config)
    section = overridden(template.tree, overrides).get("data")
    keys = {
        key: section[key] for key in ("field", "group", "max_bytes") if isinstance(section, dict) and key in section
    }
    return validate(Reading, keys, f"{template.name}: data")
