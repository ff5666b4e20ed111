import runpy

import pytest

from hchunk import HchunkError
from hchunk.config.resolve import presets, resolve
from hchunk.config.trees import dump_yaml
from hchunk.model.blocks.base import Shape
from tests.helpers import ROOT, STORED


def test_values_are_read_by_their_keys_type(config):
    read = resolve(config, ["flops=1e16", "context=1e3", "data.field=no", "data.train=007", "compile=no"])
    assert (read.flops, read.context, read.data.field, read.data.train, read.compile) == (
        1e16,
        1000,
        "no",
        ["007"],
        False,
    )


@pytest.mark.parametrize("path", ["**/*.txt", "books #2", "a: b", "x=y"])
def test_a_path_in_an_override_is_taken_as_it_stands(config, path):
    assert resolve(config, [f"data.train={path}"]).data.train == [path]


@pytest.mark.parametrize("preset", [name for name in presets() if name != "finetune"])
def test_a_saved_config_reads_back_the_same(preset, tmp_path):
    last = list(resolve(preset).arms)[-1]
    read = resolve(preset, [f"arms.{last}.training.muon_lr=0.01", "data.field='null'"])
    (tmp_path / "saved.yaml").write_text(dump_yaml(read.model_dump()))
    assert resolve(tmp_path / "saved.yaml").model_dump() == read.model_dump()


def test_an_arms_training_keys_lie_on_top_of_the_runs(config):
    read = resolve(config, ["training.muon_lr=0.5", "training.clip=3", "arms.hnet.training.muon_lr=0.02"])
    settings = [read.training_of(arm) for arm in read.arms.values()]
    assert [(own.muon_lr, own.clip) for own in settings] == [(0.5, 3), (0.02, 3)]


def test_the_paper_recipe_switches_the_additions_off_unless_they_are_given(config):
    def additions(*overrides):
        arm = resolve(config, overrides).arms["hnet"]
        return arm.chunker.guidance, arm.chunker.ratio_weight, arm.ngrams, arm.projections, arm.identity_skip

    assert additions() == (0.03, 0, [2, 3, 4, 5, 6, 7, 8], True, True)
    assert additions("arms.hnet.recipe=hashed") == (0.3, 1, [2, 3, 4, 6, 8], True, True)
    assert additions("arms.hnet.recipe=paper") == (0, 0.03, [], False, False)
    assert additions("arms.hnet.recipe=paper", "arms.hnet.ngrams=[2]") == (0, 0.03, [2], False, False)


def test_an_override_changes_one_of_two_arms_that_share_an_anchor(tmp_path):
    text = "data: {train: x}\nflops: 1\narms:\n  a: &a {layout: [T1], width: 8}\n  b: *a\n  c: {<<: *a, width: 24}"
    (tmp_path / "c.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert [arm.width for arm in resolve(tmp_path / "c.yaml", ["arms.b.width=16"]).arms.values()] == [
        [8],
        [16],
        [24],
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("flop=1e9", 'unknown key "flop". Did you mean "flops"'),
        ("arms.hnet.chunker.poling=max", 'unknown key "arms.hnet.chunker.poling". Did you mean "pooling"'),
        ("arms.width={layout: [T1], widht: 8}", 'Did you mean "width"'),
        ("flops", "KEY=VALUE"),
        ("flops=lots", "flops: should be a valid number"),
        ("flops=inf", "flops: should be a finite number"),
        ("context=1.5", "context: should be a valid integer"),
        ("data=corpus", "data: should be a mapping"),
        ("data={field: x}", 'the key "data.train" is missing'),
        ("arms.hnet.layout=[C2, T8, C2]", r"arms.hnet.layout: a layout is \[blocks\] or"),
        ("arms.hnet.layout=[C2, [_8], C2]", "'_8' is not a stack of blocks"),
        ("arms.hnet.layout=[C0, [T8], C2]", "'C0' is not a stack of blocks"),
        ("arms.hnet.layout=[C*, [T*], C2]", "only one count"),
        ("arms.hnet.layout=" + "[C1, " * 9 + "[T1]" + ", C1]" * 9, "at most 8 stages"),
        ("arms.bpe.layout=[T*]", "the first arm, bpe, needs a real count"),
        ("arms.hnet.width=[16]", "arms.hnet: width needs one entry for each level"),
        ("arms.bpe.width=[30]", "multiple of 8"),
        ("arms.bpe.heads=3", "multiple of 8 x 3 heads"),
        ("arms.bpe={layout: [T1], width: 512, heads: 1}", "at most 256 wide"),
        ("arms.bpe.chunker.kind=space", "no inner level"),
        ("arms.hnet.tokenizer.kind=bpe", "not both"),
        ("arms={../up: {layout: [T1], width: 8}}", "an arm's name becomes a folder"),
        ("arms={}", "arms: .*at least 1"),
    ],
)
def test_a_mistake_names_its_key_and_cause(config, override, message):
    with pytest.raises(HchunkError, match=message):
        resolve(config, [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"flops: 1\nseed: 0\nflops: 2", 'c.yaml, line 3: duplicate key "flops"'),
        (b"arms:\n  a: {width: 8, width: 16}", 'line 2: duplicate key "width"'),
        (b"flops: [1\nseed: 0", "c.yaml, line 2"),
        (b"flops: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        (b"# caf\xe9\nflops: 1", "not UTF-8"),
        (b"", "a config is a YAML mapping"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "c.yaml").write_bytes(content)
    with pytest.raises(HchunkError, match=message):
        resolve(tmp_path / "c.yaml")


def aliases(shape):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {shape.replace('@', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (aliases("[@, @]"), "holds over the limit of 100,000 values"),
        (aliases("{<<: [@, @]}"), "over the limit of 100,000 values"),
        ("a: &a [*a]", "inside its own anchor"),
        ("a: " + "[" * 5000, "nested over the limit of 32 levels"),
        ("#" * 2**21, "over the limit of 1 MiB"),
        (
            "data: {train: x}\nflops: 1\narms:\n" + "".join(f" a{n}: {{layout: [T1], width: 8}}\n" for n in range(257)),
            "at most 256",
        ),
    ],
    ids=["aliases", "merges", "a loop", "nesting", "size", "arms"],
)
def test_an_absurd_config_is_refused_by_a_stated_limit(tmp_path, text, message):
    (tmp_path / "absurd.yaml").write_text(text)
    with pytest.raises(HchunkError, match=message):
        resolve(tmp_path / "absurd.yaml")


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("chunker.kind=learned", (5, 32, True, 0.03)),
        ("chunker.kind=space", (None, 32, True, 0.03)),
        ("chunker.bytes_per_chunk=40", (40, None, True, 0.03)),
        ("recipe=paper", (None, None, False, 0)),
    ],
)
def test_the_quickstarts_recipe_makes_way_for_overrides(override, expected):
    chunker = resolve("quickstart", [f"arms.hnet.{override}"]).arms["hnet"].chunker
    assert (chunker.bytes_per_chunk, chunker.max_length, chunker.controller, chunker.guidance) == expected


def test_the_mlp_ratio_follows_each_levels_width_unless_a_width_is_given():
    def widths(*more):
        stages = "arms.hnet.layout=[C1, [C1, [T1], C1], C1]", "arms.hnet.width=[8, 48, 96]"
        arm = resolve("quickstart", [*stages, "arms.hnet.mlp_ratio=0.33", *more]).arms["hnet"]
        return [Shape.of(arm, level).mlp_width for level in range(3)]

    assert widths() == [0, 16, 32]
    assert widths("arms.hnet.mlp_width=null") == [8, 16, 32]
    assert widths("arms.hnet.mlp_ratio=null", "recipe=lookup") == [64, 128, 256]
    assert widths("arms.hnet.mlp_width=[3, 4, 5]") == [3, 4, 5]


def test_the_configs_page_is_that_of_its_types():
    script = runpy.run_path(str(ROOT / "docs/make_config.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run: python docs/make_config.py"


def test_a_key_by_level_takes_one_value_or_one_for_each(config):
    arm = resolve(config, ["arms.hnet.attention_window=[3,9]", "arms.hnet.state_size=[5]"]).arms["hnet"]
    assert [(arm.at_level("attention_window", at), arm.at_level("state_size", at)) for at in (0, 1)] == [(3, 5), (9, 5)]
    with pytest.raises(HchunkError, match="attention_window needs one entry for each level"):
        resolve(config, ["arms.hnet.attention_window=[3,9,27]"])


def test_an_arm_with_no_layout_is_the_model_that_it_starts_from(config):
    stored = STORED / "format-5"
    keys = ["data.train=new", f"start_from={stored / 'hnet'}", "arms.tuned.chunker.guidance=0"]
    tuning, earlier = resolve("finetune", keys), resolve(stored / "config.yaml").arms["hnet"].model_dump()
    earlier["chunker"]["guidance"] = 0
    assert (tuning.context, tuning.arms["tuned"].model_dump() | {"start_from": None}) == (64, earlier)
    own = resolve(config, [f"arms.more.start_from={stored / 'bpe'}", "context=32"])
    assert (own.context, own.arms["more"].tokenizer.source, own.arms["bpe"].start_from) == (
        32,
        str(stored / "bpe"),
        None,
    )
    for overrides, message in [
        ([], "start_from: name the model"),
        ([f"start_from={stored}"], "Name one of its models"),
    ]:
        with pytest.raises(HchunkError, match=message):
            resolve("finetune", overrides)


def test_a_config_written_by_hand_gets_the_recipe_of_auto():
    arms = {
        "bpe": {"tokenizer": {}, "layout": ["T1"], "width": 8},
        "hnet": {"layout": ["C1", ["T1"], "C1"], "width": [8, 8]},
    }
    ours, auto = resolve({"data": {"train": "x"}, "flops": 1, "arms": arms}).arms, resolve("auto", ["flops=1e12"]).arms
    keys = {
        "frequent_units",
        "mlp_width",
        "characters",
        "ngrams",
        "ngram_table",
        "ngram_slices",
        "copy_orders",
        "chunker",
    }
    assert [arm.model_dump(include=keys) for arm in ours.values()] == [
        arm.model_dump(include=keys) for arm in auto.values()
    ]


def test_an_arm_with_a_layout_keeps_the_table_of_the_model_that_it_starts_from():
    stored = STORED / "format-4"
    earlier = resolve(stored / "config.yaml").arms["hnet"]
    arm = {"layout": earlier.layout.nested(), "width": earlier.width, "start_from": stored / "hnet"}
    tuned = resolve({"data": {"train": "x"}, "flops": 1, "arms": {"tuned": arm}}).arms["tuned"]
    assert earlier.ngrams
    assert (tuned.ngrams, tuned.ngram_rows, tuned.ngram_table) == (earlier.ngrams, earlier.ngram_rows, "hashed")
