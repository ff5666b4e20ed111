"""What a study compares, and how it searches for each arm's best setting.

The study's config leaves every size open. At each budget the search tries sizes, then the trials of `TUNING`, then more
seeds. Each of those rounds is ranked on the validation split, and depends only on its own budget's earlier rounds.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hchunk.config import ArmConfig, Config, RunConfig
from hchunk.config.recipes import DEFAULT_RECIPE
from hchunk.config.resolve import Draft, resolve
from hchunk.config.sizes import SizeTable
from hchunk.config.tokenizer import KEYS
from hchunk.config.trees import Override
from hchunk.errors import HchunkError
from hchunk.evaluation.fairness import has_rival, kind_of, rival_of, rival_tokenizer
from hchunk.runs.stored.ranking import rank
from hchunk.sweeps.points import Choice, SweepPoint

AUTO = "auto"
TOKEN_ARM = "tokens"  # A study renames the presets' `bpe` arm, since its best tokenizer may be Unigram.
SIZE_KEYS = ("width", "heads", "mlp_width", "ngram_rows", "output_rows")
SIZES = (1, 0, -1)  # rows of the size table, counted from the one that suits the budget
MAX_EXTENSIONS = 3  # rounds that add a size, because the best was the smallest or the largest tried
SEEDS = 3  # for each best setting, including the seed that it was chosen on
OTHER_KIND = {"bpe": "unigram", "unigram": "bpe", "kmer": "bpe"}
OTHER_RATE = 0.7  # the factor on a chunker's bytes per chunk
CURVE_POINTS = 3

StudyArm = dict[str, Any]  # as a config gives it
Change = Callable[[ArmConfig, RunConfig, bytes | None], StudyArm]  # The bytes are the corpus's alphabet.


def open_sizes(given: Draft, overrides: list[Override]) -> Draft:
    """Return the study's config, with its overrides. A config without `sizes` takes them from `auto`."""
    tree = {"recipe": DEFAULT_RECIPE} | given.tree
    if "sizes" not in tree:
        tree = _without_sizes(tree) | {"sizes": Draft.read(AUTO).tree["sizes"]}
    tree = given._replace(tree={key: value for key, value in tree.items() if key != "flops"}).changed(overrides).tree
    if isinstance(curve := tree.get("curve", {}), dict):
        tree["curve"] = {"points": CURVE_POINTS} | curve
    draft = Draft(given.name, tree)
    arms = (config := small_config(draft, f"flops={tree.get('flops', 1e12)}")).arms
    if config.controls:
        raise HchunkError(
            "controls: a study tunes each arm's size and rate by itself, so they would not stay the H-Net's. Give "
            "controls=true to train or sweep, or add a rule as an arm to tune: arms.stride.chunker.kind=stride."
        )
    if fixed := next((name for name in arms if "width" in tree["arms"][name]), None):
        raise HchunkError(f"arms.{fixed}.width: a study chooses each arm's size. To fix it, use `hchunk sweep`.")
    kept = {name: tree["arms"][name] for name in arms if not _is_tried_anyway(name, arms)}
    if len(kept) < 2:
        raise HchunkError(
            f"{given.name}: a study compares at least two arms, and it tries BPE and Unigram as one of them."
        )
    names = {"bpe": TOKEN_ARM} if TOKEN_ARM not in kept and "bpe" in kept and arms["bpe"].tokenizer else {}
    return Draft(given.name, tree | {"arms": {names.get(name, name): arm for name, arm in kept.items()}})


def for_alphabet(tree: dict[str, Any], byte_values: bytes | None) -> dict[str, Any]:
    """If the alphabet is as small as DNA's, make a stock first token arm start with k-mers. It tries BPE later.

    BPE does best there at the smallest size, which has the smallest vocabulary. So k-mers would be too weak if they
    were tried only at BPE's best size.
    """
    rival = rival_tokenizer(byte_values).model_dump(exclude_unset=True)
    name, arm = next(iter(tree["arms"].items()))
    own = arm.get("tokenizer")
    if rival["kind"] != "kmer" or own is None or own.get("source") or own.get("kind", "bpe") not in ("bpe", "unigram"):
        return tree
    tokenizer = {key: value for key, value in own.items() if key in KEYS["kmer"]} | rival
    return tree | {"arms": tree["arms"] | {name: arm | {"tokenizer": tokenizer}}}


def _without_sizes(tree: dict[str, Any]) -> dict[str, Any]:
    tree = copy.deepcopy(tree)
    arms = tree["arms"].values() if isinstance(tree.get("arms"), dict) else ()
    for section in (section for section in (tree, *arms) if isinstance(section, dict)):
        for parent, key in (("training", "batch_size"), ("tokenizer", "vocab_size")):
            if isinstance(section.get(parent), dict):
                section[parent].pop(key, None)
        for key in SIZE_KEYS:
            section.pop(key, None)
        if "layout" in section and "*" not in str(section["layout"]):
            section["layout"] = _open_depth(section["layout"])
    return tree


def _open_depth(layout: Any) -> Any:
    """The layout with `*` for the last count of its innermost stack."""
    match layout:
        case [encoder, list(inner), decoder]:
            return [encoder, _open_depth(inner), decoder]
        case [str(stack)]:
            return [re.sub(r"\d+$", "*", stack)]
    return layout


def _is_tried_anyway(name: str, arms: dict[str, ArmConfig]) -> bool:
    """Return True if the arm is the first arm with the other tokenizer, which the search tries in any case."""
    first, arm = next(iter(arms.values())), arms[name]
    if arm is first or not (first.tokenizer and arm.tokenizer) or first.tokenizer.kind == "kmer":
        return False
    return _other_tokenizer(first.model_dump()) == arm.model_dump() | {"ngram_rows": first.ngram_rows}


def small_config(draft: Draft, *overrides: str) -> Config:
    """Resolve the draft at a tiny budget, to check it and to read the keys that every run shares."""
    return resolve(draft, ["flops=1e11", "size=0", *overrides])


def size_table_at(draft: Draft, budget: float) -> SizeTable:
    return Draft(draft.name, draft.tree | {"flops": budget}).size_table()


def config_at(draft: Draft, budget: float) -> Config:
    """Resolve the draft at a budget, with the arms at the size that suits it."""
    return resolve(draft, [f"flops={budget}"])


def _other_tokenizer(arm: StudyArm) -> StudyArm:
    kind = OTHER_KIND.get(arm["tokenizer"].get("kind"))
    keys = {key: value for key, value in arm["tokenizer"].items() if key != "k"}
    return arm | {"tokenizer": keys | {"kind": kind}} if kind and keys.keys() <= KEYS[kind] else arm


def _other_units(arm: ArmConfig, run: RunConfig, byte_values: bytes | None) -> StudyArm:
    """Give a token arm the rival tokenizer, or BPE if it has the rival. Give a chunking arm shorter chunks."""
    keys = arm.model_dump()
    if arm.tokenizer and has_rival([kind_of(arm.tokenizer)], byte_values):
        return _other_tokenizer(keys)
    if arm.tokenizer:
        return rival_of(arm, arm.tokenizer.cut_to or arm.tokenizer.vocab_size, byte_values).model_dump()
    if arm.chunker and (rate := round(OTHER_RATE * (arm.chunker.bytes_per_chunk or 0), 3)) > 1:
        least = max(1, round(OTHER_RATE * arm.chunker.min_positions, 3))
        return keys | {"chunker": keys["chunker"] | {"bytes_per_chunk": rate, "min_positions": least}}
    return keys


def _rates_times(factor: float) -> Change:
    def change(arm: ArmConfig, run: RunConfig, byte_values: bytes | None) -> StudyArm:
        keys, settings = arm.model_dump(), run.training_of(arm)
        rates = {"muon_lr": factor * settings.muon_lr, "adamw_lr": factor * settings.adamw_lr}
        return keys | {"training": keys["training"] | rates}

    return change


class Tuning(NamedTuple):
    """Trials that each change an arm's best setting so far. None depends on another, so they train side by side."""

    title: str
    trials: dict[str, Change]  # by the label that goes into a run's name


# These rounds come after the sizes and before the seeds. Every arm gets every trial.
TUNING = (
    Tuning("the other tokenizer, or shorter chunks", {"trial=other-units": _other_units}),
    Tuning("learning rates", {"rates=0.5": _rates_times(0.5), "rates=2": _rates_times(2)}),
)


def expected_rounds(seeds: int) -> list[list[str]]:
    """List the labels of each round's runs, without the rounds that add a size."""
    tuning = (list(tuning.trials) for tuning in TUNING)
    return [[f"size={step}" for step in SIZES], *tuning, [f"seed+{number}" for number in range(1, seeds)]]


class Round(NamedTuple):
    """The points that one budget trains next."""

    title: str
    choices: list[Choice]
    later: list[int]  # the number of points in each round that is sure to follow
    extensions: int  # the number of rounds that are expected to add a size before those

    @property
    def rounds_after(self) -> int:
        return len(self.later) + self.extensions


class Setting(NamedTuple):
    """How the search came to an arm of a trial. Unlike the arm's own keys, this carries over to another budget."""

    size: int
    changes: tuple[Change, ...] = ()


@dataclass
class Search:
    """The search at one budget. Every trial is a run of all arms, so that they get the same number of trials."""

    draft: Draft
    budget: float
    byte_values: bytes | None  # the corpus's alphabet
    seeds: int = SEEDS
    trials: list[SweepPoint] = field(default_factory=list)
    settings: dict[str, dict[str, Setting]] = field(default_factory=dict)  # by the label of a run, and then by arm

    def rounds(self) -> Iterator[Round]:
        """Yield each round that has points. The caller must add a round's points to `trials` before it takes the next.

        Each choice follows from the stored scores, so a resumed search makes the same choices.
        """

        def round_of(number: int, title: str, choices: Iterator[Choice], extensions: int = 0) -> Iterator[Round]:
            if listed := list(choices):
                later = expected_rounds(self.seeds)[number + 1 :]
                yield Round(title, listed, list(map(len, later)), extensions)

        yield from round_of(0, "three sizes", self.first_sizes(), extensions=1)  # as is usual on English
        for _ in range(MAX_EXTENSIONS):
            yield from round_of(0, "another size, since the best was at the edge", self.further_sizes())
        for number, tuning in enumerate(TUNING, 1):
            yield from round_of(number, tuning.title, self.changes(tuning.trials))
        yield from round_of(len(TUNING) + 1, "the winners with more seeds", self.more_seeds())

    def best(self) -> dict[str, SweepPoint]:
        """Return the trial in which each arm did best, or nothing if some arm failed in every trial."""
        trials = {f"{trial.folder.name}/{arm}": (trial, arm) for trial in self.trials for arm in trial.config.arms}
        folders = {name: trial.folder / arm for name, (trial, arm) in trials.items() if trial.run.model(arm).exists}
        best = {row.arm: trials[row.models[0]][0] for row in rank(folders, torch.device("cpu")) if row.rank == 1}
        arms = self.draft.tree["arms"]
        return {arm: best[arm] for arm in arms} if best.keys() == arms.keys() else {}

    def settings_of(self, trials: dict[str, SweepPoint]) -> dict[str, Setting]:
        """Return each arm's setting in its trial."""
        return {arm: self.settings[str(trial.choice)][arm] for arm, trial in trials.items()}

    def first_sizes(self) -> Iterator[Choice]:
        return self._of_sizes({size_table_at(self.draft, self.budget).size + step for step in SIZES})

    def further_sizes(self) -> Iterator[Choice]:
        """Return the untried sizes that are next to an arm's best size."""
        best = {setting.size for setting in self.settings_of(self.best()).values()}
        tried = {setting.size for own in self.settings.values() for setting in own.values()}
        return self._of_sizes({size + step for size in best for step in SIZES} - tried)

    def changes(self, trials: dict[str, Change]) -> Iterator[Choice]:
        if best := self.best():
            for label, change in trials.items():
                arms = {arm: change(at.config.arms[arm], at.config, self.byte_values) for arm, at in best.items()}
                settings = {
                    arm: Setting(old.size, (*old.changes, change)) for arm, old in self.settings_of(best).items()
                }
                yield self._of_arms(arms, settings, label)

    def more_seeds(self) -> Iterator[Choice]:
        if best := self.best():
            arms = {arm: trial.config.arms[arm].model_dump() for arm, trial in best.items()}
            for number in range(1, self.seeds):
                seed = (self.trials[0].config.seed + number) % 2**32
                yield self._of_arms(arms, self.settings_of(best), "trial=best", f"seed={seed}")

    def _of_sizes(self, sizes: set[int]) -> Iterator[Choice]:
        for size in sorted(sizes.intersection(size_table_at(self.draft, self.budget).steps)):
            choice = Choice([f"flops={self.budget}", f"size={size}"], [f"flops={self.budget:g}", f"size={size:+d}"])
            self.settings[str(choice)] = dict.fromkeys(self.draft.tree["arms"], Setting(size))
            yield choice

    def _of_arms(self, arms: dict[str, StudyArm], settings: dict[str, Setting], label: str, *overrides: str) -> Choice:
        given = [f"flops={self.budget}", f"arms={json.dumps(arms, ensure_ascii=False)}", *overrides]
        choice = Choice(given, [f"flops={self.budget:g}", label, *overrides])
        self.settings[str(choice)] = settings
        return choice
