"""Lets a corpus move. A run knows its text by its hash, and its paths only say where that was last seen."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from hchunk.config.base import listed
from hchunk.config.data import SPLITS
from hchunk.config.loading import dump_yaml
from hchunk.model.storage.checksums import CONFIG
from hchunk.model.storage.origin import save_paths
from hchunk.runs.folder import RUN_CONFIG, UNFINISHED, models_of
from hchunk.support.files import read_plain_json, rewrite_json, write_text

FIRST_WITHOUT_PATHS = 9  # the format

Tree = dict[str, Any]  # with a `data` section, such as a run's `identity` or a model's origin


def paths(tree: Tree) -> list[str]:
    entries = (entry for split in SPLITS for entry in listed(tree["data"].get(split) or ()))
    return [entry if isinstance(entry, str) else entry["path"] for entry in entries]


def with_paths(tree: Tree, new: Iterable[str]) -> Tree:
    """The same tree with other `paths`."""
    data, left = tree["data"], iter(new)
    splits = {
        split: [next(left) if isinstance(entry, str) else entry | {"path": next(left)} for entry in listed(data[split])]
        for split in SPLITS
        if data.get(split)
    }
    return tree | {"data": data | splits}


def placeless(tree: Tree) -> Tree:
    """What is left to compare where the corpus's hash is compared too."""
    return with_paths(tree, ["PATH"] * len(paths(tree)))


def record_move(run: Path, identity: Tree) -> None:
    """Write the paths in a run's `identity` into each of its files that is used to find the text again."""
    new = paths(identity)

    def has_moved(tree: Tree) -> bool:
        return len(paths(tree)) == len(new) and paths(tree) != new

    for folder in models_of(run):
        content = read_plain_json(folder / CONFIG)
        if not content["origin"]:
            continue
        if content["format_version"] >= FIRST_WITHOUT_PATHS:
            arm = identity["arms"].get(folder.name, content["arm"])
            save_paths(folder, content | {"arm": arm, "origin": identity})  # This also restores a lost file.
        elif has_moved(content["origin"]):
            rewrite_json(folder / CONFIG, content | {"origin": with_paths(content["origin"], new)})
    # The run's own record comes last, so that a move that was interrupted is found again.
    if (path := run / UNFINISHED).exists():
        if has_moved(content := read_plain_json(path)):
            rewrite_json(path, with_paths(content, new))
    elif has_moved(content := yaml.safe_load((path := run / RUN_CONFIG).read_bytes())):
        write_text(path, dump_yaml(with_paths(content, new)))
