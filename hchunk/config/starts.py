"""Fine-tuning: an arm with `start_from` and no `layout` is the model that it starts from, but for the keys it gives."""

import os
from pathlib import Path
from typing import Any

from hchunk.config.inheritance import merged
from hchunk.errors import HchunkError
from hchunk.support.files import read_json, read_plain_json

# These say how the earlier model was trained, and not what it is.
NOT_INHERITED = ("training", "level_multipliers", "start_from")

# Our own rates would undo the training of a large model, which a converted one is likely to be.
FOR_CONVERTED = {"optimizer": "adamw", "adamw_lr": 1e-4, "embedding_multiplier": 1, "router_multiplier": 1}


def with_starts(run: dict[str, Any]) -> dict[str, Any]:
    """A config's tree, in which each arm has the run's `start_from`, and what it leaves to that model."""
    if not isinstance(run.get("arms"), dict):
        return run
    arms = dict(run["arms"])
    for number, (name, arm) in enumerate((name, arm) for name, arm in run["arms"].items() if isinstance(arm, dict)):
        start = arm.get("start_from")
        if run.get("start_from") and (start is None or isinstance(start, dict)):
            start = {"model": run["start_from"]} | (start or {})
            arms[name] = arm = arm | {"start_from": start}
        if "layout" in arm:
            continue
        if isinstance(folder := start.get("model") if isinstance(start, dict) else start, str):
            stored, inherited = _stored(Path(os.path.expanduser(folder)))
            arms[name] = merged(inherited, arm, ("chunker", "training"))
            if not number:
                run = {"context": stored.get("context")} | run
            if _comes_from_elsewhere(stored):
                arms[name] = merged({"training": _gentle(run.get("training"), arm.get("training"))}, arms[name])
        elif "start_from" in run:
            raise HchunkError("start_from: name the model to start from, such as start_from=runs/first/hnet.")
    return run | {"arms": arms}


def _stored(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A model's config.json, and the keys that an arm inherits from it."""
    if not (path := folder / "config.json").is_file() or "format_version" not in read_plain_json(path):
        arms = ", ".join(str(file.parent) for file in sorted(folder.glob("*/config.json")))
        hint = (
            f"Name one of its models: {arms}."
            if arms
            else "`hchunk convert` makes one of other formats, or of a name on the Hub."
        )
        raise HchunkError(f"start_from: {folder} is not a model folder. {hint}")
    if not isinstance(arm := (config := read_json(path)).get("arm"), dict):
        raise HchunkError(f'{path}: the key "arm" is missing.')
    # A key that an earlier format lacks has the config's own default, whatever the run's recipe.
    inherited = {key: value for key, value in arm.items() if key not in NOT_INHERITED} | {"recipe": "default"}
    if arm.get("tokenizer"):
        inherited["tokenizer"] = {"source": os.path.abspath(folder)}
    return config, inherited


def _comes_from_elsewhere(config: dict[str, Any]) -> bool:
    """Whether the model was converted, or started from one that was."""
    start = config["arm"].get("start_from")
    return not config.get("origin") or (isinstance(start, dict) and start.get("flops", 0) is None)


def _gentle(*sections: Any) -> dict[str, Any]:
    """Those of the keys for a converted model that no `training` section sets. A rate for Muon asks for Muon."""
    given = {key for section in sections if isinstance(section, dict) for key in section}
    given |= {"optimizer"} if "muon_lr" in given else set()
    return {key: value for key, value in FOR_CONVERTED.items() if key not in given}
