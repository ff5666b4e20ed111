"""What makes two runs the same run: their config, but for a few keys, and the hash of their corpus."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from hchunk.config import ArmConfig, Config, DataConfig
from hchunk.config.data import COVERED_BY_HASH
from hchunk.data.corpus.corpus import Corpus
from hchunk.evaluation.pools import EFFORT
from hchunk.model.plugins.parts import literals

# These keys may differ from one command to the next, since they change a model only by rounding, if at all.
MAY_CHANGE = ("device", "strategy", "compile", "checkpoint_every", "loggers", "quote", "rival", "sizes_measured")
MAX_SHOWN = 200  # the characters of a value that a message quotes
_IGNORED: dict[str, Any] = {**dict.fromkeys(MAY_CHANGE, True), "curve": {"points"}, "training": EFFORT}


class TextHashes(NamedTuple):
    """Hashes of the whole corpus, the training split and the held-out split."""

    whole: str
    train: str
    held_out: str

    @classmethod
    def of(cls, corpus: Corpus) -> "TextHashes":
        return cls(corpus.hash, corpus.train.hash, corpus.held_out.hash)


@dataclass(frozen=True)
class Identity:
    """A run knows its text by its hash. The config's paths only say where that text was last seen."""

    config: Config
    corpus: str

    def to_json(self) -> dict[str, Any]:
        arms = {name: arm_keys(arm) for name, arm in self.config.arms.items()}
        return {"corpus": self.corpus} | self.config.model_dump(exclude=_IGNORED) | {"arms": arms}

    def keys(self) -> dict[str, Any]:
        """All that must stay the same for the work in a folder to count."""
        return self.to_json() | {"data": self.config.data.beyond_hash()}

    def moved_to(self, paths: Iterable[str]) -> "Identity":
        return Identity(self.config.model_copy(update={"data": self.config.data.moved_to(paths)}), self.corpus)

    def changes(self, new: "Identity", arms: Iterable[str]) -> list[str]:
        """Describe how `new` differs, in its shared keys and in these arms."""
        names = list(arms)
        old_keys, new_keys = (
            keys | {"arms": {name: keys["arms"].get(name) for name in names}} for keys in (self.keys(), new.keys())
        )
        causes = reading_changes(self.config.data, new.config.data) if self.corpus != new.corpus else []
        return [*differences(old_keys, new_keys), *causes]


def arm_keys(arm: ArmConfig) -> dict[str, Any]:
    """The keys of an arm that decide its model."""
    keys = arm.model_dump()
    training = {key: value for key, value in keys["training"].items() if key not in EFFORT}
    return keys | {"training": training, "options": literals(keys["options"])}  # config.yaml has options as text.


def reading_changes(old: DataConfig, new: DataConfig) -> list[str]:
    """Describe the changes that `beyond_hash` ignores, which may be why a corpus's hash has changed."""
    before, after = ({"data": data.model_dump(include=COVERED_BY_HASH)} for data in (old, new))
    return list(differences(before, after))


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yield each dotted key at which two trees differ, with both values."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        plain = key != ".corpus" and not any(
            isinstance(value, dict) or len(str(value)) > MAX_SHOWN for value in (old, new)
        )
        yield key.removeprefix(".") + (f" (was {old}, now {new})" if plain else "")
