"""`resolve` turns what the user gave into one typed config.

An arm's key gets its value from the first of these that has one:

1. the overrides, and then the config itself;
2. for an arm that an override adds, the config's own arm of the same kind;
3. the row of `sizes` that suits the budget, or `parameters`;
4. the model that the arm starts from;
5. the arm's recipe, or else the run's;
6. the key's default.

What depends on the corpus, such as a layout's `*` and the rows of a table, is left to runs/planning.py.
"""

import os
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from hchunk import migrations
from hchunk.config.arm import BY_LEVEL, OUTPUT_KEYS, TABLE_KEYS
from hchunk.config.base import validate
from hchunk.config.layout import stages_in
from hchunk.config.recipes import RATE_FOLLOWS_TEXT, RECIPES, recipe_of
from hchunk.config.run import Config
from hchunk.config.sizes import SizeTable
from hchunk.config.tokenizer import keys_of
from hchunk.config.trees import Override, Tree, as_tree, overridden, read_yaml
from hchunk.errors import HchunkError, naming
from hchunk.support.files import PathLike, model_format, read_plain_json

ConfigSource = PathLike | Mapping[str, Any]

# These keys say how a model was trained, and not what it is, so an arm that starts from it does not inherit them.
NOT_INHERITED = ("training", "level_multipliers", "start_from")
# Converted models are usually large, and the default learning rates would damage them.
FOR_CONVERTED = {"optimizer": "adamw", "adamw_lr": 1e-4, "embedding_multiplier": 1, "router_multiplier": 1}


def presets() -> dict[str, Path]:
    files = Path(str(resources.files("hchunk.configs"))).glob("*.yaml")
    return {file.stem: file for file in sorted(files)}


class Draft(NamedTuple):
    """A config as it was written. A sweep or a study resolves one draft many times, with other overrides."""

    name: str  # for messages
    tree: Tree

    @classmethod
    def read(cls, source: "ConfigSource | Draft") -> "Draft":
        """Read a YAML file, a preset by its name, or a dict of what such a file would hold."""
        if isinstance(source, Draft):
            return source
        if isinstance(source, Mapping):
            return cls("config", migrations.config(as_tree(source, "config")))
        path, name = Path(source) if Path(source).is_file() else presets().get(str(source)), str(source)
        if path is None:
            raise HchunkError(f"{name}: no such config file or preset (the presets are: {', '.join(presets())}).")
        if not isinstance(tree := read_yaml(path, name), dict):
            raise HchunkError(f"{name}: a config is a YAML mapping with the keys data, flops and arms.")
        return cls(name, migrations.config(tree))

    def changed(self, overrides: Iterable[Override]) -> "Draft":
        """Return the draft with the overrides written in, and with the keys that its new arms inherit."""
        tree = overridden(self.tree, overrides)
        arms = {name: self._inheriting(name, arm) for name, arm in _arms(tree).items()}
        return Draft(self.name, tree | {"arms": tree["arms"] | arms} if arms else tree)

    def size_table(self) -> SizeTable:
        keys = {key: self.tree[key] for key in SizeTable.model_fields if self.tree.get(key) is not None}
        return validate(SizeTable, keys, self.name)

    def _inheriting(self, name: str, arm: Tree) -> Tree:
        """Add the keys that a new arm inherits. With `sizes`, an arm that an override replaces whole inherits too."""
        own, is_sized = _arms(self.tree), "sizes" in self.tree
        alike = [other for other, keys in own.items() if _reads_tokens(keys) == _reads_tokens(arm)]
        if name in alike and is_sized:
            return _compatible(own[name], arm) | arm
        if alike and (name not in own or is_sized):
            return _merged(_compatible(own[alike[0]], arm), arm, "tokenizer", "chunker", "training")
        return arm


def resolve(source: ConfigSource | Draft, overrides: Iterable[Override] = ()) -> Config:
    """Return the typed config. Raises `HchunkError`, which names the file and the key, for any mistake in it."""
    draft = Draft.read(source).changed(overrides)
    table = draft.size_table() if "sizes" in draft.tree else None
    for key in () if table else ("size", "parameters"):
        if draft.tree.get(key) is not None:
            raise HchunkError(f'{draft.name}: "{key}" picks a row of "sizes", which it lacks. Use the preset auto.')
    run = table.fill_run(draft.tree) if table else draft.tree
    for number, (name, arm) in enumerate(_arms(run).items()):
        arm = _with_shared_keys(arm, run)
        arm = table.fill_arm(arm, is_first=not number) if table else arm
        with naming(draft.name):
            arm, context = _with_start(arm, run)
        run = run | {"arms": run["arms"] | {name: arm}}
        if context and not number:
            run = {"context": context} | run
    return validate(Config, run, draft.name)


def _arms(tree: Tree) -> dict[str, Tree]:
    """The arms that are mappings. Validation drops the null ones, and explains the others."""
    arms = tree["arms"] if isinstance(tree.get("arms"), dict) else {}
    return {name: arm for name, arm in arms.items() if isinstance(arm, dict)}


def _reads_tokens(arm: Tree) -> bool:
    return arm.get("tokenizer") is not None


def _merged(inherited: Tree, own: Tree, *sections: str) -> Tree:
    """The `sections` are merged key by key. Any other key of the arm's own replaces what it inherits."""
    both = (key for key in sections if all(isinstance(arm.get(key), dict) for arm in (inherited, own)))
    return inherited | own | {key: inherited[key] | own[key] for key in both}


def _compatible(parent: Tree, arm: Tree) -> Tree:
    """The parent's keys, less those that cannot go with the arm's own layout, chunker or tokenizer."""
    keys, stages = dict(parent), stages_in(arm.get("layout"))
    if "start_from" in arm and "layout" not in arm:  # The arm inherits from that model instead.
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


def _with_shared_keys(arm: Tree, run: Tree) -> Tree:
    """Give the arm the run's `recipe` and `start_from`, unless it has its own."""
    shared = {"recipe": run["recipe"]} if str(run.get("recipe")) in RECIPES else {}
    if run.get("start_from") and isinstance(start := arm.get("start_from") or {}, dict):
        arm = arm | {"start_from": {"model": run["start_from"]} | start}
    return shared | arm


def _with_start(arm: Tree, run: Tree) -> tuple[Tree, int | None]:
    """Give an arm the keys of the model that it starts from. If it takes the layout too, also return the context."""
    start = arm.get("start_from")
    if not isinstance(name := start.get("model") if isinstance(start, dict) else start, str):
        if "start_from" in run and "layout" not in arm:
            raise HchunkError("start_from: name the model to start from, such as start_from=runs/first/hnet.")
        return arm, None
    stored = _stored_model(folder := Path(os.path.expanduser(name)))
    inherited = {key: value for key, value in stored["arm"].items() if key not in NOT_INHERITED}
    if "layout" in arm:
        return {key: inherited[key] for key in _kept_keys(arm, inherited) if key in inherited} | arm, None
    if _reads_tokens(inherited):
        inherited["tokenizer"] = {"source": os.path.abspath(folder)}
    if _was_converted(stored):
        inherited["training"] = _gentle_training(run.get("training"), arm.get("training"))
    return _merged(inherited, arm, "chunker", "training"), stored.get("context")


def _kept_keys(arm: Tree, earlier: Tree) -> list[str]:
    """The keys that an arm takes from the model that it starts from, even if it has its own layout.

    Without them, its tables and its head would start again from zero.
    """
    if _reads_tokens(arm) != _reads_tokens(earlier):
        return []
    same_levels = stages_in(arm["layout"]) == stages_in(earlier.get("layout"))
    kept = [*OUTPUT_KEYS, "characters", *["mlp_width"] * same_levels]
    if not earlier.get("ngrams"):
        return kept
    if "recipe" not in arm:
        return [*kept, *TABLE_KEYS]
    both_select = earlier.get("ngram_table") == recipe_of(arm).arm.get("ngram_table", "selected") == "selected"
    return [*kept, "ngram_rows", *["ngrams"] * both_select]


def _stored_model(folder: Path) -> Tree:
    if model_format(folder) != "hchunk":
        arms = ", ".join(str(file.parent) for file in sorted(folder.glob("*/config.json")))
        convert = "`hchunk convert` makes one of other formats, or of a name on the Hub."
        hint = f"Name one of its models: {arms}." if arms else convert
        raise HchunkError(f"start_from: {folder} is not a model folder. {hint}")
    stored = migrations.model(read_plain_json(path := folder / "config.json"), path)
    if not isinstance(stored.get("arm"), dict):
        raise HchunkError(f'{path}: the key "arm" is missing.')
    return stored


def _was_converted(model: Tree) -> bool:
    """Whether the model was converted, or started from one that was."""
    start = model["arm"].get("start_from")
    return not model.get("origin") or (isinstance(start, dict) and start.get("flops", 0) is None)


def _gentle_training(*sections: Any) -> Tree:
    """The keys of FOR_CONVERTED that no `training` section sets. A rate for Muon asks for Muon."""
    given = {key for section in sections if isinstance(section, dict) for key in section}
    given |= {"optimizer"} if "muon_lr" in given else set()
    return {key: value for key, value in FOR_CONVERTED.items() if key not in given}
