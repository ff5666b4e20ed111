"""Recipes: named sets of defaults for an arm."""

from typing import Any, Literal, NamedTuple

RecipeName = Literal["default", "paper", "plain", "tiny", "lean", "lookup", "lean-lookup"]

# These kinds of chunker have no target rate.
RATE_FOLLOWS_TEXT = ("space",)


class Recipe(NamedTuple):
    """Each part holds the keys that differ from the config's own defaults."""

    arm: dict[str, Any] = {}
    token_arm: dict[str, Any] = {}  # on top of `arm`, where there is a tokenizer
    chunker: dict[str, Any] = {}
    rate: dict[str, Any] = {}  # on top of `chunker`, unless the arm gives its own rate, which a cap might rule out

    def fill(self, arm: dict[str, Any]) -> dict[str, Any]:
        """The arm as a config gives it, with the recipe's value for each key that it leaves out."""
        chunker, layout = arm.get("chunker"), arm.get("layout")
        if chunker is None and isinstance(layout, list) and len(layout) > 1:
            chunker = {}
        if isinstance(chunker, dict):
            if chunker.get("kind") in RATE_FOLLOWS_TEXT:
                chunker = self.chunker | self.rate | {"bytes_per_chunk": None} | chunker
            else:
                chunker = self.chunker | ({} if "bytes_per_chunk" in chunker else self.rate) | chunker
        return self.arm | (self.token_arm if arm.get("tokenizer") is not None else {}) | arm | {"chunker": chunker}


_TINY = Recipe(
    arm={"ngrams": [2, 3, 4, 5, 7]},
    chunker={"guidance": 0.03, "ratio_weight": 0, "controller": True},
    rate={"bytes_per_chunk": 5, "max_length": 32},
)
_LOOKUP = Recipe(
    arm={
        "ngrams": [2, 3, 4, 5, 6, 7],
        "ngram_table": "selected",
        "ngram_slices": 3,
        "copy_orders": [1, 2, 3, 4, 6, 8, 12, 16, 24],
    },
    token_arm={"ngrams": [2, 3, 4], "ngram_slices": 6, "copy_orders": [1, 2, 3, 4, 6, 8]},
    chunker={"guidance_unit": "character"},
)

_PLAIN = Recipe(
    arm={"ngrams": [], "projections": False, "identity_skip": False}, chunker={"guidance": 0, "ratio_weight": 0.03}
)
_OFFICIAL_BLOCKS = {
    "attention_window": 1024,
    "rotary_share": 0.5,
    "state_size": 128,
    "qk_norm": False,
    "biases": True,
    "norm_epsilon": 1e-5,
}

RECIPES = {
    "default": Recipe(token_arm={"ngrams": [2]}),
    "paper": _PLAIN._replace(arm=_PLAIN.arm | _OFFICIAL_BLOCKS),
    "plain": _PLAIN,
    "tiny": _TINY,
    # In a table of a few thousand rows, longer n-grams only collide with the useful ones.
    "lean": _TINY._replace(arm={"ngrams": [2, 3, 4]}),
    "lookup": _LOOKUP,
    "lean-lookup": _LOOKUP._replace(chunker=_TINY.chunker | _LOOKUP.chunker, rate=_TINY.rate),
}
# Their n-grams suit bytes alone, so a token arm does not take them from its run.
FOR_BYTES = ("tiny", "lean")


def recipe_of(arm: dict[str, Any]) -> Recipe:
    """Of an arm as a config gives it. The config's own check names a recipe that does not exist."""
    return RECIPES.get(str(arm.get("recipe")), RECIPES["default"])


def renamed(tree: Any, names: dict[str, str]) -> Any:
    """A config's tree, or an arm's, in which the recipes that are keys of `names` have given way to their values."""
    if not isinstance(tree, dict):
        return tree
    if isinstance(arms := tree.get("arms"), dict):
        tree = tree | {"arms": {name: renamed(arm, names) for name, arm in arms.items()}}
    return tree | {"recipe": names[recipe]} if (recipe := str(tree.get("recipe"))) in names else tree


def with_recipe(run: dict[str, Any]) -> dict[str, Any]:
    """A config's tree, in which each arm that names no recipe has the run's."""
    if str(run.get("recipe")) not in RECIPES or not isinstance(arms := run.get("arms"), dict):
        return run

    def takes_it(arm: Any) -> bool:
        return isinstance(arm, dict) and (arm.get("tokenizer") is None or run["recipe"] not in FOR_BYTES)

    shared = {"recipe": run["recipe"]}
    return run | {"arms": {name: shared | arm if takes_it(arm) else arm for name, arm in arms.items()}}
