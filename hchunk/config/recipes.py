"""Recipes: named sets of defaults for an arm."""

from typing import Any, Literal, NamedTuple

from hchunk.config.layout import stages_in

RecipeName = Literal["grouped", "lean-lookup", "lookup", "hashed", "plain", "paper"]
DEFAULT_RECIPE: RecipeName = "grouped"

# These kinds of chunker have no target rate.
RATE_FOLLOWS_TEXT = ("space",)
# A control's bytes per chunk may be this many times its H-Net's, or the H-Net's this many times the control's.
RATE_RATIO = 1.2


def same_rate(one: float, other: float) -> bool:
    return max(one, other) <= RATE_RATIO * min(one, other)


class Recipe(NamedTuple):
    """Each part holds the keys that differ from the config's own defaults."""

    arm: dict[str, Any] = {}
    token_arm: dict[str, Any] = {}  # on top of `arm`, where there is a tokenizer
    hnet: dict[str, Any] = {}  # on top of `arm`, where the layout chunks
    chunker: dict[str, Any] = {}
    rate: dict[str, Any] = {}  # on top of `chunker`, unless the arm sets a rate, which may exceed `max_length`

    def fill(self, arm: dict[str, Any]) -> dict[str, Any]:
        """Return the arm's keys, with the recipe's value for each one that it leaves out."""
        if (chunker := arm.get("chunker")) is None and stages_in(arm.get("layout")):
            chunker = {}
        if isinstance(chunker, dict):
            if chunker.get("kind") in RATE_FOLLOWS_TEXT:
                chunker = self.chunker | self.rate | {"bytes_per_chunk": None} | chunker
            else:
                chunker = self.chunker | ({} if "bytes_per_chunk" in chunker else self.rate) | chunker
        return self.keys_for(arm) | arm | {"chunker": chunker}

    def keys_for(self, arm: dict[str, Any]) -> dict[str, Any]:
        """Return the recipe's keys for this kind of arm, but for its chunker's."""
        if arm.get("tokenizer") is not None:
            return self.arm | self.token_arm
        return self.arm | (self.hnet if stages_in(arm.get("layout")) else {})


_TOKEN_LOOKUP = {"ngrams": [2, 3, 4], "ngram_slices": 6, "copy_orders": [1, 2, 3, 4, 6, 8]}
_RATIO_LOSS = {"guidance": 0.3, "ratio_weight": 1, "controller": False}
_HASHED = Recipe(
    arm={"ngrams": [2, 3, 4, 6, 8], "ngram_rows": 2**18, "ngram_table": "hashed", "ngram_slices": 1, "copy_orders": []},
    token_arm={"ngrams": [2]},
    chunker=_RATIO_LOSS | {"guidance_unit": "byte"},
)
_PLAIN = Recipe(
    arm=_HASHED.arm | {"ngrams": [], "projections": False, "identity_skip": False},
    chunker=_HASHED.chunker | {"guidance": 0, "ratio_weight": 0.03},
)
_OFFICIAL_BLOCKS = {
    "attention_window": 1024,
    "rotary_share": 0.5,
    "state_size": 128,
    "qk_norm": False,
    "biases": True,
    "norm_epsilon": 1e-5,
}

_LEAN = Recipe(token_arm=_TOKEN_LOOKUP, rate={"bytes_per_chunk": 5, "min_positions": 3, "max_length": 32})
# A small model does better with fewer FLOPs and larger tables. DNA has too few n-grams under order 8 to fill those.
GROUPED = _LEAN._replace(
    arm={"frequent_units": 64},
    hnet={"ngrams": [2, 3, 4, 5, 6, 7, 8], "output_rows": None, "mlp_width": [0], "characters": True},
)

RECIPES = {
    "grouped": GROUPED,
    "lean-lookup": _LEAN,
    "lookup": Recipe(token_arm=_TOKEN_LOOKUP, chunker=_RATIO_LOSS),
    "hashed": _HASHED,
    "plain": _PLAIN,
    "paper": _PLAIN._replace(arm=_PLAIN.arm | _OFFICIAL_BLOCKS),
}


def recipe_of(arm: dict[str, Any]) -> Recipe:
    """The recipe that an unchecked arm names, or else the default. Validation explains an unknown name."""
    return RECIPES.get(str(arm.get("recipe")), RECIPES[DEFAULT_RECIPE])
