"""The preset `auto`, and its table of sizes."""

import random
from itertools import pairwise

import numpy as np
import pytest

from hchunk import HchunkError
from hchunk.config.arm import MATCH
from hchunk.config.resolve import Draft, presets, resolve
from hchunk.config.sizes import SizeRow
from hchunk.model.language_model import LanguageModel
from hchunk.tokenizers import Bytes

ROWS = Draft.read("auto").size_table().sizes


class Vocabulary(Bytes):
    """All that a model's size needs of a tokenizer."""

    vocab_size = 0

    def __init__(self, size):
        super().__init__()
        self.vocab_size = size


def sizes(flops, *overrides):
    config = resolve("auto", [f"flops={flops}", *overrides])
    tokens, hnet = config.arms.values()
    bpe = Vocabulary(tokens.tokenizer.vocab_size)
    first = LanguageModel.build(tokens, bpe, config.context, "meta").sizes()

    def with_rows(rows):
        return LanguageModel.build(hnet.model_copy(update={"ngram_rows": rows}), bpe, config.context, "meta").sizes()

    one, two = with_rows(1).parameters, with_rows(2).parameters
    return first, with_rows(1 + (first.parameters - one) // (two - one))


def test_from_1e11_to_1e21_the_arms_match_and_grow_with_the_budget():
    found = [sizes(row.flops) for row in ROWS if 1e11 <= row.flops <= 1e21]
    assert len(found) == 21
    for tokens, hnet in found:
        assert hnet.main_parameters == tokens.main_parameters
        assert hnet.parameters == pytest.approx(tokens.parameters, rel=0.001)
        assert hnet.embedding_parameters < 0.9 * hnet.parameters
    assert all(1.15 < larger.parameters / smaller.parameters < 2.4 for (smaller, _), (larger, _) in pairwise(found))


@pytest.mark.parametrize("flops", [1e17, 1e19, 1e21])
def test_a_large_budget_reads_about_sixty_bytes_for_each_parameter_of_the_main_network(flops):
    config = resolve("auto", [f"flops={flops}"])
    tokens, bytes_per_token = config.arms["bpe"], 4.2
    model = LanguageModel.build(tokens, Vocabulary(tokens.tokenizer.vocab_size), config.context, "meta")
    windows = flops / model.network.training_flops([np.array([round(config.context / bytes_per_token)])])
    assert 52 < windows * config.context / model.sizes().main_parameters < 68


def test_a_budget_takes_the_nearest_row_and_size_moves_only_the_shape():
    home = next(number for number, row in enumerate(ROWS) if row.flops == 1e13)
    for flops, size in (6e12, 0), (1.7e13, 0), (1e13, 2), (1e13, -3):
        config, row = resolve("auto", [f"flops={flops}", f"size={size}"]), ROWS[home + size]
        assert config.arms["hnet"].width == [row.byte_width, row.width]
        assert config.arms["bpe"].tokenizer.vocab_size == row.vocab_size
        assert (config.training.batch_size, config.training.muon_lr) == (ROWS[home].batch_size, ROWS[home].muon_lr)


def test_parameters_gives_arms_of_that_size_at_a_budget_that_suits_them():
    draw = random.Random(0)
    for wanted in [round(10 ** draw.uniform(4.5, 10.2)) for _ in range(12)]:
        tokens, hnet = sizes("null", f"parameters={wanted}")
        assert [tokens.parameters, hnet.parameters] == pytest.approx([wanted, wanted], rel=0.07)
        assert hnet.embedding_parameters < 0.92 * wanted
        if wanted > 3e7:
            assert 8 < resolve("auto", [f"parameters={wanted}"]).flops / (6 * wanted) / wanted < 15


def test_a_rows_own_parameters_give_that_row():
    for row in ROWS:
        by_size, by_budget = (resolve("auto", [key]) for key in (f"parameters={row.parameters}", f"flops={row.flops}"))
        assert by_size.model_dump() == by_budget.model_dump()


def test_with_flops_too_parameters_moves_only_the_shape():
    both, budget, size = (
        resolve("auto", keys.split()) for keys in ("flops=1e17 parameters=1e8", "flops=1e17", "parameters=1e8")
    )
    assert both.model_dump() == budget.model_dump() | {"arms": size.model_dump()["arms"]}
    assert (size.flops, resolve("auto").flops) == (6.2e17, 1e12)
    with pytest.raises(HchunkError, match="parameters and size both"):
        resolve("auto", ["parameters=1e8", "size=0"])


@pytest.mark.parametrize(
    ("keys", "unmeasured"),
    [
        ("flops=1e11", None),
        ("flops=1e13 size=-1", None),
        ("flops=1e15 size=1", "sizes"),
        ("flops=1e16 parameters=1e6", "batch and learning rates"),
        ("flops=3e10", "sizes, batch and learning rates"),
        ("parameters=1e9", "sizes, batch and learning rates"),
        ("flops=1e19 sizes_measured=null", None),
    ],
)
def test_the_table_knows_which_rows_were_never_measured(keys, unmeasured):
    note = Draft.read("auto").changed(keys.split()).size_table().unmeasured
    assert (note and note.removeprefix("These ").partition(" have never been measured")[0]) == unmeasured


def test_any_key_that_the_user_gives_wins():
    given = [
        "arms.bpe.width=96",
        "arms.bpe.tokenizer.vocab_size=999",
        "arms.hnet.ngram_rows=77",
        "training.muon_lr=0.5",
    ]
    config = resolve("auto", [*given, "arms.hnet.layout=[m1, [T7], m1]", "training.batch_size=3", "context=100"])
    tokens, hnet = config.arms.values()
    assert (tokens.width, tokens.tokenizer.vocab_size, hnet.ngram_rows) == ([96], 999, 77)
    assert (str(hnet.layout), config.context) == ("[m1, [T7], m1]", 100)
    assert (config.training.batch_size, config.training.muon_lr) == (3, 0.5)


def test_another_context_keeps_the_bytes_of_a_step():
    usual, short = resolve("auto"), resolve("auto", ["context=64"])
    assert short.training.batch_size * 64 == usual.training.batch_size * usual.context


def test_arms_of_the_users_own_get_sizes_too():
    row = next(row for row in ROWS if row.flops == 1e16)
    added = ["arms.two.layout=[C1, [C1, [T*], C1], C1]", "arms.gpt.tokenizer.source=gpt2", "arms.bpe=null"]
    hnet, two, gpt = resolve("auto", ["flops=1e16", *added]).arms.values()
    assert hnet.ngram_rows > 1  # It is first now, and has nothing to match.
    assert str(two.layout) == f"[C1, [C1, [T{row.depth}], C1], C1]"
    assert row.byte_width == two.width[0] < two.width[1] < two.width[2] == gpt.width[0] == row.width


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("auto", "size=99", r"size: at 1e\+12 FLOPs, the table has sizes from -\d+ to \d+"),
        ("auto", "size=big", "size: should be a valid integer"),
        ("auto", "flops=lots", "flops: should be a valid number"),
        ("auto", "context=none", "context: "),
        ("auto", "arms.hnet.layout=7", "arms.hnet.layout: "),
        ("auto", "arms.bpe.tokenizer=7", "arms.bpe.tokenizer: should be a mapping"),
        ("auto", "sizes=[[1e9, 1]]", "sizes.0"),
        ("auto", f"sizes={[list(ROWS[1]), list(ROWS[0])]}", "sizes: each row's budget must be larger"),
        ("auto", "recipe=best", "recipe: should be 'grouped', 'lean-lookup', "),
        ("auto", "arms.hnet.ngram_slices=9", "arms.hnet.ngram_slices: "),
        ("auto", "arms.hnet.copy_orders=0", "arms.hnet.copy_orders.0: "),
        ("auto", "parameters=1B", "parameters: should be a valid integer"),
        ("auto", "parameters=5", "parameters: the table reaches from 7,424 to "),
        ("auto", "parameters=1e12", "parameters: the table reaches from 7,424 to "),
        ("auto", "parameters=1e16", "parameters: should be "),
        ("auto", "sizes_measured=1e12", "sizes_measured: "),
        ("quickstart", "sizes_measured=[1, 2]", 'unknown key "sizes_measured"'),
        ("quickstart", "parameters=1e6", '"parameters" picks a row of "sizes"'),
        ("quickstart", "size=1", 'picks a row of "sizes"'),
        ("quickstart", "arms.hnet.ngram_rows=0", "ngram_rows: should be greater than 0"),
    ],
)
def test_a_mistake_names_its_key(preset, override, message):
    with pytest.raises(HchunkError, match=message):
        resolve(preset, [override])


def test_the_presets_comment_names_the_columns():
    assert ", ".join(SizeRow._fields) in " ".join(presets()["auto"].read_text().replace("#", "").split())


@pytest.mark.parametrize("preset", ["auto", "quickstart", "small", "small-2stage"])
def test_the_papers_recipe_takes_the_table_out_of_any_preset(preset):
    assert resolve(preset, ["arms.hnet.recipe=paper"]).arms["hnet"].ngrams == []


@pytest.mark.parametrize("preset", ["auto", "quickstart", "small", "small-2stage"])
def test_an_arm_that_is_added_to_a_preset_gets_the_same_aids_unless_it_names_a_recipe(preset):
    added = "{tokenizer: {kind: unigram}, layout: [T1], width: 8}"
    arms = resolve(preset, [f"arms.added={added}", f"arms.own={added}", "arms.own.recipe=hashed"]).arms
    aids = {name: (arm.ngrams, arm.ngram_table, arm.ngram_slices, arm.copy_orders) for name, arm in arms.items()}
    assert aids["added"] == aids["bpe"] != aids["own"] == ([2], "hashed", 1, [])
    assert arms["hnet"].selects_ngrams
    assert arms["hnet"].copy_orders


@pytest.mark.parametrize(
    ("recipe", "orders"),
    [("lookup", [[2, 3, 4], [2, 3, 4, 5, 6, 7, 8]]), ("hashed", [[2], [2, 3, 4]]), ("paper", [[], []])],
)
def test_a_runs_recipe_gives_each_arm_the_orders_that_suit_its_table(recipe, orders):
    assert [arm.ngrams for arm in resolve("auto", [f"recipe={recipe}"]).arms.values()] == orders


def test_the_arms_of_the_preset_vocabulary_have_the_same_parameters():
    config = resolve("vocabulary")
    first, *others = (
        LanguageModel.build(arm, Vocabulary(arm.tokenizer and arm.tokenizer.vocab_size), 64, "meta").sizes()
        for arm in config.arms.values()
    )
    assert [sizes.parameters for sizes in others] == pytest.approx([first.parameters] * len(others), rel=0.01)


@pytest.mark.parametrize("preset", ["quickstart", "small", "small-2stage"])
def test_a_presets_h_net_has_room_for_a_table_that_matches_the_parameters(preset):
    tokens, hnet = (resolve(preset).arms[name] for name in ("bpe", "hnet"))
    bpe = Vocabulary(tokens.tokenizer.vocab_size)
    assert hnet.ngram_rows == MATCH
    hnet = hnet.model_copy(update={"ngram_rows": bpe.vocab_size, "output_rows": bpe.vocab_size})
    first, other = (LanguageModel.build(arm, bpe, 64, "meta").sizes().parameters for arm in (tokens, hnet))
    assert other < first


def test_an_added_arm_is_the_presets_arm_of_its_kind_with_its_own_keys():
    added = ["arms.mine.chunker.kind=stride", "arms.other.tokenizer.kind=unigram"]
    for preset in "auto", "quickstart", "small":
        arms = {name: arm.model_dump() for name, arm in resolve(preset, added).arms.items()}
        assert arms["mine"] == arms["hnet"] | {"chunker": arms["hnet"]["chunker"] | {"kind": "stride"}}
        own = {"tokenizer": arms["bpe"]["tokenizer"] | {"kind": "unigram"}, "ngram_rows": arms["other"]["ngram_rows"]}
        assert arms["other"] == arms["bpe"] | own
    replaced = resolve("auto", ["arms.hnet={chunker: {kind: space}}", "arms.flat.layout=[T2]"]).arms
    assert [arm.mlp_ratio for arm in replaced.values()] == [1, 1, 1]
    assert resolve("small", ["arms.flat={layout: [T2], width: [64]}"]).arms["flat"].chunker is None


@pytest.mark.parametrize("flops", [row.flops for row in ROWS])
def test_both_arms_get_a_grouped_head_or_neither_does(flops):
    tokens, hnet = resolve("auto", [f"flops={flops}"]).arms.values()
    assert tokens.frequent_units == hnet.frequent_units == (64 if flops < 1e16 else None)
    assert (tokens.output_rows, hnet.output_rows > 0) == (0, flops < 1e16)


@pytest.mark.parametrize("recipe", ["hashed", "plain", "paper"])
@pytest.mark.parametrize("preset", ["auto", "quickstart"])
def test_the_simpler_recipes_keep_a_plain_head_and_their_mlps(preset, recipe):
    for arm in resolve(preset, [f"recipe={recipe}"]).arms.values():
        assert (arm.frequent_units, arm.output_rows, arm.mlp_width) == (None, 0, None)


def test_a_plain_head_gets_a_smaller_vocabulary_and_as_many_parameters():
    grouped, plain = sizes(1e13)[0], sizes(1e13, "arms.bpe.frequent_units=null")[0]
    assert (grouped.vocab_size, plain.vocab_size) == (5120, 2048)
    assert plain.parameters == pytest.approx(grouped.parameters, rel=0.02)


@pytest.mark.parametrize(("flops", "frequent"), [(3.2e15, 64), (1e16, None)])
def test_the_budget_chooses_the_kind_of_head_at_any_size(flops, frequent):
    configs = (resolve("auto", [f"flops={flops}", f"size={size}"]) for size in (-1, 0, 1))
    assert {arm.frequent_units for config in configs for arm in config.arms.values()} == {frequent}


def test_quickstart_has_the_arms_of_auto():
    ours, theirs = (
        resolve(preset).arms["hnet"].model_dump(exclude={"ngram_rows", "output_rows"})
        for preset in ("quickstart", "auto")
    )
    assert ours == theirs


def test_only_the_byte_level_of_any_layout_that_chunks_loses_its_mlps():
    assert [arm.mlp_width for arm in resolve("auto").arms.values()] == [None, [0, None]]
    for layout, widths in ("[C1, [C1, [T1], C1], C1]", [0, None, None]), ("[T2]", None):
        assert resolve("auto", [f"arms.hnet.layout={layout}"]).arms["hnet"].mlp_width == widths


def test_a_table_whose_rows_end_before_the_heads_columns_gives_a_plain_head():
    tree = Draft.read("auto").tree
    tokens, hnet = resolve(tree | {"sizes": [row[:12] for row in tree["sizes"]]}).arms.values()
    assert (tokens.frequent_units, hnet.frequent_units, hnet.output_rows, hnet.mlp_width) == (None, None, 0, None)
