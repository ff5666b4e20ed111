"""What a study compares: a config whose sizes are left open, and the trials that each arm gets at each budget."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hchunk.config import ArmConfig, Config, RunConfig
from hchunk.config.loading import ConfigSource, Template
from hchunk.config.sizes import Dial
from hchunk.config.tokenizer import KEYS
from hchunk.errors import HchunkError
from hchunk.evaluation.rival import has_rival, kind_of, rival_of, rival_tokenizer
from hchunk.runs.presets import template_for

AUTO = "auto"
TOKEN_ARM = "tokens"  # The arm that the presets call `bpe` may end up with Unigram.
SIZE_KEYS = ("width", "heads", "mlp_width", "ngram_rows")
SIZES = (1, 0, -1)  # steps from the size that suits the budget
MAX_EXTENSIONS = 3
SEEDS = 3  # of a winner, with the one that it won on
OTHER_KIND = {"bpe": "unigram", "unigram": "bpe", "kmer": "bpe"}
OTHER_RATE = 0.7  # times a chunker's bytes a chunk
CURVE_POINTS = 3

Arm = dict[str, Any]  # as a config gives it
Change = Callable[[ArmConfig, RunConfig, bytes | None], Arm]  # The last is the corpus's alphabet.


def open_sizes(config: ConfigSource, overrides: list[str], out: Path) -> Template:
    """The study's config, with its overrides. One that has no `sizes` gives up its own sizes for those of `auto`."""
    given = template_for(config, overrides, out)
    tree = given.tree
    if "sizes" not in tree:
        tree = _without_sizes(tree) | {"sizes": template_for(AUTO, [], out).tree["sizes"]}
    tree = given._replace(tree={key: value for key, value in tree.items() if key != "flops"}).changed(overrides).tree
    if isinstance(curve := tree.get("curve", {}), dict):
        tree["curve"] = {"points": CURVE_POINTS} | curve
    template = Template(given.name, tree)
    arms = any_config(template, f"flops={tree.get('flops', 1e12)}").arms
    if fixed := next((name for name in arms if "width" in tree["arms"][name]), None):
        raise HchunkError(f"arms.{fixed}.width: a study chooses each arm's size. To fix it, use `hchunk sweep`.")
    kept = {name: tree["arms"][name] for name in arms if not _is_a_trial_of_the_first(name, arms)}
    if len(kept) < 2:
        raise HchunkError(
            f"{given.name}: a study compares at least two arms, and it tries BPE and Unigram as one of them."
        )
    names = {"bpe": TOKEN_ARM} if TOKEN_ARM not in kept and "bpe" in kept and arms["bpe"].tokenizer else {}
    return Template(given.name, tree | {"arms": {names.get(name, name): arm for name, arm in kept.items()}})


def for_alphabet(tree: dict[str, Any], letters: bytes | None) -> dict[str, Any]:
    """On a small alphabet, a stock token arm starts as k-mers, and tries BPE later.

    A BPE's best size there is the smallest, for the sake of its vocabulary, and k-mers of that size would be too weak.
    """
    rival = rival_tokenizer(letters).model_dump(exclude_unset=True)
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


def _is_a_trial_of_the_first(name: str, arms: dict[str, ArmConfig]) -> bool:
    first, arm = next(iter(arms.values())), arms[name]
    if arm is first or not (first.tokenizer and arm.tokenizer) or first.tokenizer.kind == "kmer":
        return False
    return _other_tokenizer(first.model_dump()) == arm.model_dump() | {"ngram_rows": first.ngram_rows}


def any_config(template: Template, *overrides: str) -> Config:
    """A small config, to check the template with and to read the keys that every run shares."""
    return template.config(["flops=1e11", "size=0", *overrides])


def dial_at(template: Template, budget: float) -> Dial:
    return Template(template.name, template.tree | {"flops": budget}).dial()


def config_at(template: Template, budget: float) -> Config:
    """The arms at the size that suits the budget."""
    return template.config([f"flops={budget}"])


def _other_tokenizer(arm: Arm) -> Arm:
    kind = OTHER_KIND.get(arm["tokenizer"].get("kind"))
    keys = {key: value for key, value in arm["tokenizer"].items() if key != "k"}
    return arm | {"tokenizer": keys | {"kind": kind}} if kind and keys.keys() <= KEYS[kind] else arm


def _other_units(arm: ArmConfig, run: RunConfig, letters: bytes | None) -> Arm:
    """A token arm tries the strongest stock rival, or BPE if it is that. An arm that chunks tries shorter chunks."""
    keys = arm.model_dump()
    if arm.tokenizer and has_rival([kind_of(arm.tokenizer)], letters):
        return _other_tokenizer(keys)
    if arm.tokenizer:
        return rival_of(arm, arm.tokenizer.cut_to or arm.tokenizer.vocab_size, letters).model_dump()
    if (rate := round(OTHER_RATE * ((arm.chunker and arm.chunker.bytes_per_chunk) or 0), 3)) > 1:
        return keys | {"chunker": keys["chunker"] | {"bytes_per_chunk": rate}}
    return keys


def _rates_times(factor: float) -> Change:
    def change(arm: ArmConfig, run: RunConfig, letters: bytes | None) -> Arm:
        keys, settings = arm.model_dump(), run.training_of(arm)
        rates = {"muon_lr": factor * settings.muon_lr, "adamw_lr": factor * settings.adamw_lr}
        return keys | {"training": keys["training"] | rates}

    return change


class Round(NamedTuple):
    """Trials that each change an arm's best setting so far, and that can therefore train side by side."""

    title: str
    trials: dict[str, Change]  # by the label that goes into a run's name


# They follow the round of sizes, and come before that of seeds. Every arm gets every trial.
TUNING = (
    Round("the other tokenizer, or shorter chunks", {"units=other": _other_units}),
    Round("learning rates", {"rates=0.5": _rates_times(0.5), "rates=2": _rates_times(2)}),
)
