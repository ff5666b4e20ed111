"""A run's folder: whether a folder is one, and what it records of its run."""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from hchunk.config import ArmConfig, Config
from hchunk.config.loading import Template, read_yaml, validate
from hchunk.config.migrations import as_stored
from hchunk.data.corpus.corpus import Corpus
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import EFFORT
from hchunk.evaluation.pools import STUDY as STUDY
from hchunk.evaluation.result_files import RunResults
from hchunk.model.plugins.parts import literals
from hchunk.model.storage.folder import is_model, read_model_config
from hchunk.support.files import (
    check_output_folder,
    holds_results,
    is_ours,
    read_json,
    read_plain_json,
    versioned,
    write_json,
)
from hchunk.support.locks import Lock
from hchunk.training.checkpoint import DIVERGED, checkpoints
from hchunk.training.paths.setup import Setup

RUN_CONFIG = "config.yaml"
RESULTS = "results.json"
REPORT = "report.html"
UNFINISHED = "unfinished.json"
SWEEP = "sweep.json"
MAY_CHANGE: dict[str, Any] = {
    **dict.fromkeys(["device", "strategy", "compile", "checkpoint_every", "loggers", "quote", "rival"], True),
    "curve": {"points"},
    "training": EFFORT,
}
# What `compile` and `precision` came to by default on a CPU. On a GPU, they come to what they did.
BEFORE_FORMAT_4 = Setup(device_type="cpu", path="reference", precision="float32")
# Results from before format 8 named a winner with no allowance for seeds, and whether or not the comparison held.
UNJUDGED = {"winner": None, "withheld": ["An earlier release scored this run. Run hchunk eval on its folder."]}


class TextHashes(NamedTuple):
    """A run records the first, and its models the other two."""

    whole: str
    train: str
    held_out: str

    @classmethod
    def of(cls, corpus: Corpus) -> "TextHashes":
        return cls(corpus.hash, corpus.train.hash, corpus.held_out.hash)


def check_usable(out: Path) -> None:
    check_output_folder(out, "--out", reusable=holds_run(out), holding="run to resume")


def identity(config: Config, corpus_hash: str) -> dict[str, Any]:
    """All that must stay the same for the work in a folder to count."""
    arms = {name: arm_identity(arm) for name, arm in config.arms.items()}
    return {"corpus": corpus_hash} | config.model_dump(exclude=MAY_CHANGE) | {"arms": arms}


def arm_identity(arm: ArmConfig) -> dict[str, Any]:
    content = arm.model_dump()
    training = {key: value for key, value in content["training"].items() if key not in EFFORT}
    return content | {"training": training, "options": literals(content["options"])}  # config.yaml has them as text.


def holds_run(out: Path) -> bool:
    """A run that has lost its results or its config is known by the models that the other names."""
    return _is_marked(out) or bool(models_of(out))


def _is_marked(out: Path) -> bool:
    return (out / UNFINISHED).exists() or ((out / RESULTS).exists() and (out / RUN_CONFIG).exists())


def stored_results(out: Path) -> RunResults | None:
    """None if the file is missing, is damaged, or is not a run's."""
    try:
        content = read_plain_json(out / RESULTS)
    except HchunkError:
        return None
    kinds = {"arms": dict, "corpus": dict, "comparisons": list, "warnings": list, "split": str}
    if not (holds_results(out / RESULTS) and all(isinstance(content.get(key), kind) for key, kind in kinds.items())):
        return None
    return RunResults.parse(versioned(UNJUDGED | content))


def arm_names(out: Path) -> list[str]:
    """The arms that a run should have, by the first of its records that can be read."""
    if not (out / UNFINISHED).exists() and (results := stored_results(out)):
        return list(results.arms)
    for name, read in ((UNFINISHED, read_plain_json), (RUN_CONFIG, read_yaml)):
        with suppress(HchunkError, OSError):
            if isinstance(tree := read(out / name), dict) and isinstance(tree.get("arms"), dict):
                return list(map(str, tree["arms"]))
    return []


def models_of(out: Path) -> list[Path]:
    """The folders of a run's finished arms."""
    return [out / name for name in arm_names(out) if is_model(out / name)]


def runs_in(folder: Path) -> list[Path]:
    """The runs in a folder. Numbers sort by value, so that seed=2 comes before seed=10."""
    runs = (run for run in folder.glob("*/") if holds_run(run))
    return sorted(runs, key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(20), run.name))


def run_of(model: Path) -> Path | None:
    """The folder to leave out of a model's corpus: its run's, or the whole sweep's."""
    run = model.resolve().parent
    if is_ours(run.parent / SWEEP) and holds_run(run):
        return run.parent
    return run if _is_marked(run) else None  # Else it may be a user's own folder, with the corpus in it.


def is_finished(out: Path) -> bool:
    return (out / RESULTS).exists() and not (out / UNFINISHED).exists()


def locked(out: Path, otherwise: str, patience: float = 0) -> AbstractContextManager[object]:
    """Make the folder, and lock it. `patience` is the seconds to wait for whoever has the lock."""
    out.mkdir(parents=True, exist_ok=True)
    if not (lock := Lock.take(out / ".lock", patience)):
        raise HchunkError(f"{out}: {otherwise}")
    return lock


def has_begun(out: Path) -> bool:
    return is_finished(out) or any(has_work(arm) for arm in out.iterdir() if arm.is_dir())


def stored_setup(out: Path) -> Setup | None:
    """The setup that the folder's run began with. None if it has not begun, or if the record is lost."""
    if not (holds_run(out) and has_begun(out)):
        return None
    if not (path := out / UNFINISHED).exists():
        if not stored_results(out):
            return None
        path = out / RESULTS
    hardware = read_json(path).get("hardware")
    if not (isinstance(hardware, dict) and "path" in hardware):
        return BEFORE_FORMAT_4
    return validate(Setup, {key: hardware.get(key) for key in Setup.model_fields}, f"{path}, hardware")


def record_setup(out: Path, setup: Setup) -> None:
    write_json(out / UNFINISHED, read_json(out / UNFINISHED) | {"hardware": setup.model_dump()})


def has_work(folder: Path) -> bool:
    """An arm that diverged before its first regular checkpoint makes way for other settings."""
    return is_model(folder) or any(DIVERGED not in path.name for path in checkpoints(folder))


def stored_identity(out: Path, corpora: Iterable[TextHashes] = ()) -> dict[str, Any]:
    """The stored run's `identity`. Keys that an earlier release lacked take their defaults.

    If its results are lost, its corpus is the one among `corpora` that its models were trained on.
    """
    if not (out / UNFINISHED).exists():
        if not (out / RUN_CONFIG).exists():
            raise HchunkError(
                f"{out / RUN_CONFIG}: is missing, and no other file says how the run's arms were trained. "
                f"Restore it, or move {out} away to train them again. `hchunk eval` still scores them."
            )
        stored = Template.read(out / RUN_CONFIG)
        config = stored._replace(tree=stored.tree | {"data": as_stored(stored.tree.get("data"))}).config()
        return identity(config, _corpus_hash(out, corpora))
    content = read_json(out / UNFINISHED)
    corpus_hash, _ = content.pop("corpus", ""), content.pop("hardware", None)
    content["data"] = as_stored(content.get("data"))
    return identity(validate(Config, content, str(out / UNFINISHED)), corpus_hash)


def _corpus_hash(out: Path, corpora: Iterable[TextHashes]) -> str:
    if results := stored_results(out):
        return results.corpus.hash or ""
    origins = (read_model_config(folder).origin for folder in models_of(out))
    texts = {(origin.train_hash, origin.held_out_hash) for origin in origins if origin}
    return next((corpus.whole for corpus in corpora if (corpus.train, corpus.held_out) in texts), "")


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """The dotted keys at which two trees differ."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        plain = key != ".corpus" and not any(isinstance(value, dict) for value in (old, new))
        yield key.removeprefix(".") + (f" (was {old}, now {new})" if plain else "")
