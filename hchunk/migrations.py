"""Upgrades what an earlier release stored to today's form, as it is read. No other module knows an old format.

Each function takes the content of one kind of file, and returns it as today's release would have written it. Nothing
is written back. A key that a stored config lacks gets the value that was in force before the key existed, so the
defaults in config/ are free to change. When you add a key there, add its old behaviour to a table here.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hchunk.errors import HchunkError
from hchunk.support.files import unversioned

if TYPE_CHECKING:
    from torch import Tensor

Content = dict[str, Any]

# The keys that were added after format 1. These values are frozen.
RUN = {"strategy": "auto", "loggers": [], "quote": False, "rival": False, "first_flops": None}
DATA = {
    **dict.fromkeys(("separator", "encoding", "group", "exclude", "max_bytes")),
    "fasta": {"upper": False, "split_at_n": None},
    "holdout_test": False,
    "holdout_groups": True,
}
TRAINING = {"micro_batch": None, "activation_checkpointing": False, "optimizer": "muon", "embedding_beta2": 0.95}
ARM_SINCE_FORMAT_10 = {
    "output_rows": 0,
    "output_orders": [1, 2, 3, 4, 5],
    "output_slots": 32,
    "frequent_units": None,
    "characters": False,
    "alphabet_size": 256,
    "bytes_per_position": 1,
}
ARM = {
    **ARM_SINCE_FORMAT_10,
    "ngram_table": "hashed",
    "ngram_slices": 1,
    "copy_orders": [],
    "mlp_ratio": None,
    "rotary_share": 1,
    "expansion": 2,
    "qk_norm": True,
    "biases": False,
    "norm_epsilon": 1e-6,
    "start_from": None,
    "losses": {},
    "options": {},
}
CHUNKER = {"guidance_unit": "byte", "controller": False, "max_length": None, "entropy_model": None, "min_positions": 1}
# In a study, each of these was today's recipe `hashed`. The last two also gave a byte model the chunker LEAN.
OLD_RECIPES = ("default", "tiny", "lean")
LEAN = {"guidance": "0.03", "ratio_weight": "0", "controller": "true"}

# A config.yaml has no version. It is known by keys that every saved one has, and that nobody writes all of by hand.
SAVED_RUN = {"flops", "context", "seed", "checkpoint_every", "device", "precision", "compile", "curve", "training"}
SAVED_DATA = {"field", "format", "train", "validation", "test", "holdout_bytes"}
SAVED_ARM = {"tokenizer", "chunker", "ngrams", "ngram_rows", "projections", "identity_skip", "level_multipliers"}

# Runs before format 4 recorded no setup. On a CPU they ran eagerly, in float32.
EAGER_CPU = {"device_type": "cpu", "path": "reference", "precision": "float32"}
# Results before format 8 named a winner with no allowance for seeds, and whether or not the comparison was fair.
UNJUDGED = {"winner": None, "withheld": ["An earlier release scored this run. Run hchunk eval on its folder."]}


def config(tree: Content) -> Content:
    """Upgrade an earlier release's config.yaml. Any other config takes today's default for a key that it leaves out."""
    if not (_has(tree, SAVED_RUN) and _has(tree.get("data"), SAVED_DATA)):
        return tree
    if "quote" in tree and "detect" not in tree["data"]:  # It is of format 10 or later.
        return _with_arms({"first_flops": None} | tree, partial(_with, ARM_SINCE_FORMAT_10))
    return _run(tree)


def unfinished_run(content: Content, path: Path) -> Content:
    """Upgrade a run's unfinished.json, which holds its config, its corpus's hash and its setup."""
    version = content.get("format_version")
    content = _run(unversioned(content, path))
    _refuse_taken_letters(version, arms.values() if isinstance(arms := content.get("arms"), dict) else (), path)
    return content | {"hardware": EAGER_CPU} if version in (1, 2, 3) else content


def model(content: Content, path: Path) -> Content:
    """Upgrade a model's config.json, and add `tokenizer_file`, the name of the file that holds its subwords."""
    version, content = content.get("format_version"), unversioned(dict(content), path)
    _refuse_taken_letters(version, [content.get("arm")], path)
    arm, origin, checksums = _arm(content.get("arm")), content.get("origin"), content.get("checksums")
    if isinstance(origin, dict):
        content["origin"] = origin | {"data": _data(origin.get("data"))}
    if isinstance(checksums, dict) and "reference_tokenizer.json" in checksums:
        content["tokenizer_file"] = "reference_tokenizer.json"
    elif origin or (isinstance(arm, dict) and arm.get("tokenizer")):  # Until format 9, a reference was kept there too.
        content["tokenizer_file"] = "tokenizer.json"
    else:
        content["tokenizer_file"] = None
    return content | {"arm": arm} if arm else content


def history(model: Path, today: Path) -> Path:
    """Find a model's history of boundaries. Until format 9 it lay inside the model's folder."""
    return inside if (inside := model / "history.jsonl").exists() else today


def results(content: Content) -> Content:
    """Upgrade a run's results.json. Figures that were not measured at the time stay absent."""
    added: Content = {"sources": {}, "groups": {}, "scale": {}, "notes": [], "mixture": [], "overlap": {}}
    content = content | {key: value for key, value in (UNJUDGED | added).items() if key not in content}
    hardware = content.get("hardware")
    if isinstance(hardware, dict) and str(hardware.get("device")).endswith("CPU"):
        content["hardware"] = EAGER_CPU | hardware
    return content


def study(content: Content) -> Content:
    """Upgrade a study.json. Its config has every key of `data`, and else only the keys that the user gave."""
    tree = content["config"] | {"data": _data(content["config"]["data"])}
    recipe = tree.get("recipe", "default")  # Today a study always records its recipe.
    arms = {name: _study_arm(arm, recipe) for name, arm in tree["arms"].items()}
    return content | {"config": tree | {"recipe": "hashed" if recipe in OLD_RECIPES else recipe, "arms": arms}}


def checkpoint(header: Content, tensors: Mapping[str, "Tensor"], path: Path) -> Content:
    """Upgrade a checkpoint's header. Its `checksum` or `tokenizer` is None where there is nothing left to check.

    Raises `KeyError` or `ValueError` if the checkpoint is damaged.
    """
    version = int(header["format_version"])
    header = unversioned(header, path)
    if path.stem == "checkpoint":  # Format 1 had one file, with no step in its name and no checks in its header.
        return header | {"checksum": None, "tokenizer": None}
    if version < 10:
        if header.pop("crc32") != _crc32(header, tensors, with_shapes=version >= 7):
            raise ValueError("its checksum does not match")
        return header | {"checksum": None}
    return header


def _crc32(header: Content, tensors: Mapping[str, "Tensor"], *, with_shapes: bool) -> int:
    import torch

    names = sorted(tensors)
    shapes = [[name, str(tensors[name].dtype), tensors[name].shape] for name in names]
    checksum = zlib.crc32(json.dumps([header, shapes if with_shapes else names]).encode())
    for name in names:
        checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def _refuse_taken_letters(version: Any, arms: Iterable[Any], path: Path) -> None:
    """The blocks t and w came with format 6. Before that they were plug-ins, whose weights might fit ours."""
    for arm in (arm for arm in arms if isinstance(arm, dict) and version < 6):
        if letter := re.search(r"\b(?:[A-Za-z]\d+)*([tw])\d", json.dumps([arm.get("layout"), arm.get("chunker")])):
            raise HchunkError(
                f'{path}: "{letter[1]}" in the layout was a plug-in, and is now a built-in block. '
                "Register the plug-in under a free letter, and change the letter in this file."
            )


def _study_arm(arm: Content, of_run: str) -> Content:
    if (recipe := arm.get("recipe", of_run)) not in OLD_RECIPES:
        return arm
    arm = arm | {"recipe": "hashed"} if "recipe" in arm else arm
    if recipe == "default" or "tokenizer" in arm or len(arm.get("layout") or ()) == 1:  # One stack has no chunker.
        return arm
    chunker = arm.get("chunker") or {}
    rate = {} if "bytes_per_chunk" in chunker else {"max_length": "32", "bytes_per_chunk": "5"}
    return arm | {
        "chunker": LEAN | rate | ({"bytes_per_chunk": None} if chunker.get("kind") == "space" else {}) | chunker
    }


def _run(tree: Content) -> Content:
    tree = RUN | tree | {"data": _data(tree.get("data")), "training": _with(TRAINING, tree.get("training"))}
    return _with_arms(tree, _arm)


def _with_arms(tree: Content, upgrade: Callable[[Any], Any]) -> Content:
    if not isinstance(arms := tree.get("arms"), dict):
        return tree
    # A user may have added an arm by hand.
    return tree | {"arms": {name: upgrade(arm) if _has(arm, SAVED_ARM) else arm for name, arm in arms.items()}}


def _arm(arm: Any) -> Any:
    return ARM | arm | {"chunker": _with(CHUNKER, arm.get("chunker"))} if isinstance(arm, dict) else arm


def _data(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    splits = (split for split in ("train", "validation", "test") if isinstance(data.get(split), list))
    return DATA | _source(data) | {split: list(map(_source, data[split])) for split in splits}


def _source(source: Any) -> Any:
    """`detect` and `rules` chose among earlier ways of reading. The hashes tell whether today's gives the same text."""
    if not isinstance(source, dict):
        return "builtin:python" if source == "builtin:stdlib" else source
    kept = {key: value for key, value in source.items() if key not in ("detect", "rules")}
    return kept | {"path": _source(kept["path"])} if "path" in kept else kept


def _with(added: Content, section: Any) -> Any:
    """A damaged section is left for validation to explain."""
    return added | section if isinstance(section, dict) else section


def _has(section: Any, keys: set[str]) -> bool:
    return isinstance(section, dict) and keys <= section.keys()
