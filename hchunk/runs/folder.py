"""A run's folder: whether a folder is one, what it records of its run, and what it has lost.

It holds config.yaml, a folder for each arm, and unfinished.json until results.json and report.html are written.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hchunk import migrations
from hchunk.boundaries.history import history_file
from hchunk.config import Config
from hchunk.config.base import validate
from hchunk.config.resolve import resolve
from hchunk.config.trees import dump_yaml, read_yaml
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import STUDY
from hchunk.evaluation.result_files import RunResults
from hchunk.model.storage.folder import CONFIG, WEIGHTS, ModelFolder
from hchunk.runs.identity import Identity, TextHashes
from hchunk.support.files import check_output_folder, holds_results, is_ours, read_plain_json, write_json, write_text
from hchunk.support.locks import Lock, is_locked
from hchunk.training.checkpoint import DIVERGED, before_decay, checkpoints
from hchunk.training.metrics import FILE as METRICS
from hchunk.training.metrics import about_gaps, read_metrics
from hchunk.training.paths.setup import Setup

RUN_CONFIG = "config.yaml"
RESULTS = "results.json"
REPORT = "report.html"
UNFINISHED = "unfinished.json"
MODEL_CARD = "README.md"
SWEEP = "sweep.json"
LOCK = ".lock"  # of a sweep, or of a run's records. Each arm has its own too: see `arm_lock`.
_SPENDING = ("flops", "steps", "bytes_trained", "seconds")


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the records of one run. Every call reads the files anew."""

    path: Path

    @classmethod
    def all_in(cls, folder: Path) -> list["RunFolder"]:
        """The runs in a folder. Numbers sort by value, so that seed=2 comes before seed=10."""
        runs = (run for run in map(cls, folder.glob("*/")) if run.exists)
        return sorted(runs, key=lambda run: re.sub(r"\d+", lambda digits: digits[0].zfill(20), run.path.name))

    @property
    def exists(self) -> bool:
        """Whether the folder holds a run. One that has lost its results or its config is known by its models."""
        return self.is_marked or bool(self.models())

    @property
    def is_marked(self) -> bool:
        return self.is_unfinished or ((self.path / RESULTS).exists() and (self.path / RUN_CONFIG).exists())

    @property
    def is_unfinished(self) -> bool:
        return (self.path / UNFINISHED).exists()

    @property
    def is_finished(self) -> bool:
        return (self.path / RESULTS).exists() and not self.is_unfinished

    @property
    def has_begun(self) -> bool:
        return self.is_finished or any(self.has_work(arm.name) for arm in self.path.glob("*/"))

    @property
    def can_continue(self) -> bool:
        """Whether the run is finished, and has kept a checkpoint from which a larger budget can go on."""
        return self.is_finished and any(before_decay(model.path).exists() for model in self.models())

    def require_usable(self) -> None:
        check_output_folder(self.path, "--out", reusable=self.exists, holding="run to resume")

    def model(self, arm: str) -> ModelFolder:
        return ModelFolder(self.path / arm)

    def models(self) -> list[ModelFolder]:
        """The run's finished arms."""
        return [model for model in map(self.model, self.arm_names()) if model.exists]

    def has_work(self, arm: str) -> bool:
        """Whether the arm has a model or a checkpoint. One that diverged before its first checkpoint has neither."""
        return self.model(arm).exists or any(DIVERGED not in path.name for path in checkpoints(self.path / arm))

    def arms_in_training(self) -> list[str]:
        """The unfinished arms that some process is working on now."""
        left = [arm for arm in self.arm_names() if not self.model(arm).exists]
        if is_locked(self.path / LOCK):  # `train` holds this lock throughout, and takes the arms in turn.
            return left[:1]
        return [arm for arm in left if is_locked(self.path / arm_lock(arm))]  # Each is a job of a sweep.

    def arm_names(self) -> list[str]:
        """The arms that the run should have, by the first of its records that can be read."""
        if not self.is_unfinished and (results := self.results()):
            return list(results.arms)
        for name, read in ((UNFINISHED, read_plain_json), (RUN_CONFIG, read_yaml)):
            with suppress(HchunkError, OSError):
                if isinstance(tree := read(self.path / name), dict) and isinstance(tree.get("arms"), dict):
                    return list(map(str, tree["arms"]))
        return []

    def results(self) -> RunResults | None:
        """Read results.json. Returns None if it is missing, is damaged, or is not a run's."""
        try:
            content = read_plain_json(path := self.path / RESULTS)
        except HchunkError:
            return None
        kinds = {"arms": dict, "corpus": dict, "comparisons": list, "warnings": list, "split": str}
        if not (holds_results(path) and all(isinstance(content.get(key), kind) for key, kind in kinds.items())):
            return None
        return RunResults.parse(migrations.results(content))

    def identity(self, corpora: Iterable[TextHashes] = ()) -> Identity:
        """Read which run this is. If its results are lost, its corpus is the one of `corpora` that its models read."""
        if self.is_unfinished:
            content = self._unfinished()
            corpus, _ = content.pop("corpus", ""), content.pop("hardware", None)
            return Identity(validate(Config, content, str(self.path / UNFINISHED)), corpus)
        if not (self.path / RUN_CONFIG).exists():
            raise HchunkError(
                f"{self.path / RUN_CONFIG}: is missing, and no other file says how the run's arms were trained. "
                f"Restore it, or move {self.path} away to train them again. `hchunk eval` still scores them."
            )
        config = resolve(self.path / RUN_CONFIG)
        if results := self.results():
            return Identity(config, results.corpus.hash or "")
        origins = (model.config().origin for model in self.models())
        texts = {(origin.train_hash, origin.held_out_hash) for origin in origins if origin}
        return Identity(config, next((one.whole for one in corpora if (one.train, one.held_out) in texts), ""))

    def setup(self) -> Setup | None:
        """The device, path and precision that the run began with. None if it has not begun, or the record is lost."""
        return self.recorded_setup() if self.exists and self.has_begun else None

    def recorded_setup(self) -> Setup | None:
        """The setup on record, even if no step has been saved with it yet."""
        name, record = (UNFINISHED, self._unfinished()) if self.is_unfinished else (RESULTS, self.results() or {})
        if not (isinstance(hardware := record.get("hardware"), dict) and "path" in hardware):
            return None
        return validate(Setup, {key: hardware.get(key) for key in Setup.model_fields}, f"{self.path / name}, hardware")

    def mark_unfinished(self, identity: Identity, setup: Setup | None) -> None:
        write_json(self.path / UNFINISHED, identity.to_json() | {"hardware": setup and setup.model_dump()})

    def write_config(self, config: Config) -> None:
        write_text(self.path / RUN_CONFIG, dump_yaml(config.model_dump()))

    def record_paths(self, now: Identity) -> None:
        """Write the paths of `now` into each file that is used to find the run's text again."""
        before, data = self.identity(), now.config.data
        for model in self.models():
            model.record_paths(now.config.arms.get(model.path.name), data)  # This also restores a lost file.
        # The run's own record comes last, so that a move that was interrupted is found again.
        if before.config.data.paths != data.paths:
            moved = before.moved_to(data.paths)
            if self.is_unfinished:
                self.mark_unfinished(moved, self.setup())
            else:
                self.write_config(moved.config)

    def _unfinished(self) -> dict[str, Any]:
        return migrations.unfinished_run(read_plain_json(path := self.path / UNFINISHED), path)

    def damage(self) -> Iterator[str]:
        """Describe each finished arm that only training could make whole. That is costly, so the user decides."""
        for name in self.arm_names():
            try:
                if self.model(name).exists or self._has_lost_config(name):
                    self.model(name).check_repairable()
            except HchunkError as error:
                yield f"{error}\nTo train that arm again instead, remove {self.path / name}."

    def _has_lost_config(self, arm: str) -> bool:
        """Whether a finished arm has weights but no config.json. A save that was interrupted does not count."""
        if self.model(arm).exists or not (self.path / arm / WEIGHTS).exists() or checkpoints(self.path / arm):
            return False
        return not self.is_unfinished or bool((results := self.results()) and arm in results.arms)

    def lost_pages(self) -> list[Path]:
        """Those of a finished run's report and model cards that are missing or cut short."""
        report, cards = self.path / REPORT, (model.path / MODEL_CARD for model in self.models())
        is_whole = report.is_file() and b"</html>" in report.read_bytes()
        return [*([] if is_whole else [report]), *(card for card in cards if not card.exists())]

    def replaced_arms(self) -> list[str]:
        """List the arms whose training cost differs from results.json, which means that the model was replaced."""
        if self.is_unfinished or not (results := self.results()):
            return []

        def is_described(model: ModelFolder) -> bool:
            config, arm = model.config(), results.arms[model.path.name]
            spent = config.origin.model_dump() if config.origin else {}
            same = (math.isclose(spent.get(key, -1), arm.get(key, -2)) for key in _SPENDING)
            return CONFIG in config.accepted or all(same)

        return [model.path.name for model in self.models() if not is_described(model)]

    def needs_rebuilding(self) -> bool:
        """Whether a finished run has lost a file that can be made again."""
        lost_tokenizers = (model.lost_tokenizers() for model in self.models())
        return bool(not self.results() or self.lost_pages() or any(lost_tokenizers) or self.replaced_arms())

    def about_records(self) -> Iterator[str]:
        """Warn where the run's files no longer tell how its finished arms came about."""
        for model in self.models():
            config, metrics = model.config(), model.path / METRICS
            steps = config.origin.steps if config.origin else 0
            content = metrics.read_bytes() if metrics.is_file() else b""
            # Count the lines first, since parsing every metrics.csv of a sweep is slow.
            is_suspect = content.count(b"\n") <= steps or b"\0" in content
            if is_suspect and (gap := about_gaps(read_metrics(model.path), steps)):
                yield f"{metrics}: {gap}"
            if config.checksums and config.arm.chunker and not (history := history_file(model.path)).exists():
                yield f"{history}: is missing, so the explorer cannot show the course of training."
            if edited := model.check(config.accepted):
                yield f"{model.path}: its {' and '.join(edited)} was edited, so the results may not be this model's."

    def about_missing_arms(self, name: str) -> Iterator[str]:
        """Warn that the run, which the user calls `name`, lacks some models. Raise if one has lost its config."""
        missing = [arm for arm in self.arm_names() if not self.model(arm).exists]
        if lost := next((self.path / arm / CONFIG for arm in missing if self._has_lost_config(arm)), None):
            raise HchunkError(f"{lost}: is missing. Restore it, or name the other arms' folders to score them alone.")
        if self.is_unfinished:
            without = f" It has no model yet of {', '.join(missing)}." if missing else ""
            yield f"{name}: the run is unfinished, and only its finished arms are scored.{without}"
        elif missing:
            yield f"{name}: the verdict leaves out arms of the run whose models are missing: {', '.join(missing)}."
        if replaced := self.replaced_arms():
            yield f"{name}: these are not the models that its {RESULTS} describes: {', '.join(replaced)}."


def require_repairable(*runs: RunFolder) -> None:
    """Raise one `HchunkError` for all the damage in these runs that only training could mend."""
    if faults := [fault for run in runs for fault in run.damage()]:
        raise HchunkError("\n".join(faults))


def run_of(model: Path) -> Path | None:
    """The folder to leave out of a model's corpus: its run's, or the whole sweep's."""
    run = RunFolder(model.resolve().parent)
    if is_ours(run.path.parent / SWEEP) and run.exists:
        return run.path.parent
    return run.path if run.is_marked else None  # An unmarked folder may be the user's own, with the corpus in it.


def arm_lock(arm: str) -> str:
    return f".{arm}{LOCK}"


def locked(out: Path, otherwise: str, patience: float = 0, name: str = LOCK) -> AbstractContextManager[object]:
    """Make the folder, and lock it. `patience` is the seconds to wait for whoever has the lock."""
    out.mkdir(parents=True, exist_ok=True)
    if not (lock := Lock.take(out / name, patience)):
        raise HchunkError(f"{out}: {otherwise}")
    return lock


def about_missing_runs(folder: Path) -> Iterator[str]:
    """Warn of the runs and models that a folder holds, or that its sweep ranked, and that can no longer be read."""
    names = {path.parent.parent.name for path in folder.glob(f"*/*/{WEIGHTS}")}
    for record in (SWEEP, STUDY):
        with suppress(HchunkError, KeyError, TypeError):
            rows = read_plain_json(folder / record)["ranking"]
            names |= {model.partition("/")[0] for row in rows for model in row["models"]}
    missing = {name for name in names if not RunFolder(folder / name).exists}
    missing |= {path.parent.name for path in folder.glob(f"*/{WEIGHTS}") if not ModelFolder(path.parent).exists}
    if missing:
        yield f"{folder}: these are missing or have lost their config, and are left out: {'; '.join(sorted(missing))}."
