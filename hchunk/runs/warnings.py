"""What a plan must warn of, and what it knows will withhold the verdict."""

from collections.abc import Iterator

from hchunk.config import ArmConfig, ChunkerConfig
from hchunk.config.recipes import RECIPES
from hchunk.data.corpus import Corpus
from hchunk.data.windows import SAMPLE_BYTES
from hchunk.evaluation.fairness import Entrant, about_encoding, about_interval, mixes_units, unfair
from hchunk.model.chunkers import config_keys
from hchunk.model.chunkers.router import Router
from hchunk.runs.stored_text import earlier_texts
from hchunk.training.arm import ArmPlan


def about_unused_keys(name: str, arm: ArmConfig) -> Iterator[str]:
    """Keys that the arm's kind of chunker ignores. A saved config holds them all, so this cannot be an error."""
    if not arm.chunker:
        return
    unused = {key: value for key, value in arm.chunker if key in Router.config_keys - config_keys(arm)}
    defaults = {title: dict(ChunkerConfig()) | recipe.chunker | recipe.rate for title, recipe in RECIPES.items()}
    given = {key: value for key, value in unused.items() if value is not None}
    # A saved config has a recipe's values, but not its name.
    if not any(given.items() <= values.items() for values in defaults.values()):
        for key in (key for key, value in given.items() if value != defaults[arm.recipe][key]):
            yield f"{name}: chunker.{key} does nothing for the {arm.chunker.kind} chunker."


def foreseen(arms: list[ArmPlan]) -> list[str]:
    """The causes for no verdict that are known before the first step."""
    corpus, run = arms[0].corpus, arms[0].run
    entrants = {}
    for arm in arms:
        size, (steps, epochs) = arm.model.sizes().parameters, arm.length
        spent, text = (run.flops, run.flops, steps, epochs), (run.context, corpus.train.hash, run.data)
        entrants[arm.name] = Entrant(arm.model.arm, size, *spent, *text)
    return [*about_corpus(corpus, has_both=mixes_units(arm.model.arm for arm in arms)), *unfair(entrants)]


def about_corpus(corpus: Corpus, *, has_both: bool) -> list[str]:
    """Why the corpus can give no verdict. `has_both` is whether some arms read tokens and others bytes."""
    text = corpus.unseen[split := corpus.verdict_split]
    samples = {"training": corpus.sample, split: text.windows.sample(SAMPLE_BYTES)} if has_both else {}
    return [*text.causes(split), *about_encoding(samples), *about_interval(split, text.windows)]


def about_arms(arms: list[ArmPlan]) -> list[str]:
    """The text that the arms have met besides their training text."""
    configs = {arm.name: arm.model.arm for arm in arms}
    return about_starts(configs) + [
        f"{name}: its tokenizer comes from {source}, whose training text was not searched for held-out text."
        for name, arm in configs.items()
        if (source := arm.tokenizer and arm.tokenizer.source)
    ]


def about_starts(arms: dict[str, ArmConfig]) -> list[str]:
    return [
        f"{name}: the model that it starts from had a training text that was not searched for held-out text."
        for name, arm in arms.items()
        if earlier_texts(arm) is None
    ]
