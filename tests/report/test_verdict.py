"""What a run's output opens with, and what it says of its own limits."""

import lzma
import random
import shutil

import pytest

import hchunk
from hchunk import migrations
from hchunk.evaluation.results import Scale, Verdicts
from hchunk.evaluation.warnings import notes
from hchunk.report.breakdowns import breakdowns
from hchunk.report.display import as_text
from hchunk.report.verdict import about_curves, opening, pair_sentences, standings, worse_first
from hchunk.report.views import results_view
from tests.helpers import prose


def made(scores, half=0.01, units=None, withheld=(), rates=None):
    """Each arm is compared with those before it."""
    names = list(scores)
    pairs = [
        {"a": a, "b": b, "difference": gap, "low": gap - half, "high": gap + half, "covers": "held-out sample"}
        for number, a in enumerate(names)
        for b in names[:number]
        for gap in [scores[a] - scores[b]]
    ]
    arms = {
        name: {"bits_per_byte": score, "bytes_scored": 5000, "units": (units or {}).get(name)}
        | {"bytes_per_unit": (rates or {}).get(name, 5)}
        for name, score in scores.items()
    }
    return Verdicts.parse(
        migrations.results({"arms": arms, "comparisons": pairs, "warnings": [], "withheld": list(withheld)})
    )


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_order_of_the_arms_each_distance_is_from_the_winner_and_positive(seed):
    scores = {"w": 2.0, "x": 2.1, "y": 2.25, "z": 3.0}
    results = made(dict(random.Random(seed).sample(list(scores.items()), 4)))
    assert opening(results) == ["Winner: w, with 2.0000 bits per byte. x needs 5.0% more."]
    assert standings(results, "the test split").rows[1:] == [
        ["w", "2.0000", "", ""],
        ["x", "2.1000", "+5.0%", "+4.5% to +5.5%"],
        ["y", "2.2500", "+12.5%", "+12.0% to +13.0%"],
        ["z", "3.0000", "+50.0%", "+49.5% to +50.5%"],
    ]
    assert all(pair.low > 0 for pair in worse_first(results).comparisons)


def test_there_is_no_winner_while_an_interval_holds_zero_or_an_arm_is_alone_or_the_comparison_is_unfit():
    assert opening(made({"x": 2.005, "w": 2, "z": 3})) == [
        "No clear winner: w is first, with 2.0000 bits per byte, but level with x."
    ]
    assert opening(made({"w": 2})) == []
    assert opening(made({"w": 2, "x": 3}, withheld=["One.", "Two."])) == ["No verdict: One.", "Also: Two."]


@pytest.mark.parametrize(
    ("scores", "starts"),
    [
        ((2, 2.1, 2.2), ["Winner: bpe, with 2.0000 bits per byte. hnet needs 5.0% more.", "Keep a tokenizer"]),
        ((2.2, 2.1, 2), ["Winner: kmer", "Keep a tokenizer", "Prefer 3-mer tokens to BPE tokens, which need 10.0%"]),
        ((2, 2.1, 2.001), ["No clear winner: bpe is first", "Keep a tokenizer"]),
        ((2.1, 2, 2.001), ["No clear winner: hnet is first", "This gives no reason to drop"]),
        ((2.2, 2, 2.1), ["Winner: hnet, with 2.0000 bits per byte. kmer needs 5.0% more.", "You can drop"]),
    ],
)
def test_the_answer_says_what_it_means_for_the_tokenizer(scores, starts):
    units = {"bpe": "BPE tokens", "hnet": "learned chunks", "kmer": "3-mer tokens"}
    lines = opening(made(dict(zip(units, scores, strict=True)), units=units))
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


CONTROLLED = {"bpe": "BPE tokens", "hnet": "learned chunks", "stride": "stride chunks", "space": "space chunks"}


def controlled(*scores, **keys):
    return made(dict(zip(CONTROLLED, scores, strict=True)), units=CONTROLLED, **keys)


@pytest.mark.parametrize(
    ("scores", "ends"),
    [
        (
            (1.6, 2, 2.2, 2.1),
            [
                "hnet needs 25.0% more.",
                "beats learned chunks.",
                "helps: space needs 5.0% more bits than hnet, and stride 10.0%.",
            ],
        ),
        (
            (1.6, 2.2, 2.4, 2),
            [
                "space needs 25.0% more, and hnet 37.5%.",
                "beats space chunks and learned chunks.",
                "does not help: hnet needs 10.0% more bits than space, though hnet beats stride.",
            ],
        ),
        (
            (2.1, 2.2, 2.2, 2),
            ["bpe needs 5.0% more, and hnet 10.0%.", "space chunks beat it.", "hnet needs 10.0% more bits than space."],
        ),
        (
            (2.1, 2, 2.2, 2.005),
            [
                "level with space.",
                "learned chunks beat it.",
                "no clear gain: hnet is level with space, though hnet beats stride.",
            ],
        ),
        (
            (2, 2.012, 2.012, 2.005),
            ["level with space.", "may tell them apart.", "no clear gain: space is level with hnet."],
        ),
    ],
)
def test_the_answer_says_whether_learning_the_boundaries_helps_and_stays_right_when_a_control_leads(scores, ends):
    assert [line[-len(end) :] for line, end in zip(opening(controlled(*scores)), ends, strict=True)] == ends


@pytest.mark.parametrize("seed", range(20))
def test_learning_helps_just_when_the_hnet_is_ahead_of_every_control(seed):
    draw = random.Random(seed)
    _, hnet, *controls = scores = [draw.uniform(2, 2.05) for _ in CONTROLLED]
    said = opening(controlled(*scores))[-1]
    assert ("helps" in said, "does not help" in said) == (hnet + 0.01 < min(controls), min(controls) + 0.01 < hnet)


def test_controls_at_another_rate_or_in_an_unfair_pair_say_nothing_of_learning():
    assert "no control is near hnet's 3.0" in opening(controlled(1.6, 2, 2.2, 2.1, rates={"hnet": 3}))[-1]
    results = controlled(1.6, 2, 2.2, 2.1)
    results.comparisons = [pair.replace(withheld=pair.a == "space") for pair in results.comparisons]
    assert "hnet and space cannot be compared fairly" in opening(results)[-1]
    assert opening(controlled(1.6, 2, 2.2, 2.1, withheld=["One."])) == ["No verdict: One."]


def test_curves_that_end_in_another_order_are_explained():
    results = made({"w": 2, "x": 2.1})
    assert about_curves(results, {"w": 1.9, "x": 1.95}, 100, "test") == ""
    said = about_curves(results, {"w": 1.9, "x": 1.85}, 100, "test")
    assert all(
        part in said for part in ("x ahead of w by 0.0500", "100 bytes of the validation", "5,000 bytes of the test")
    )


def test_the_terminal_and_the_page_open_alike_and_the_terminal_shows_one_screen(run, tmp_path, parsed, cli):
    results = hchunk.train(run / "config.yaml", out=shutil.copytree(run, tmp_path / "run"))
    first, *rest = cli("eval", str(run)).stdout.splitlines()
    assert (first, len(rest) < 24, max(map(len, rest)) <= 100) == (opening(results)[0], True, True)
    text = parsed((run / "report.html").read_text(encoding="utf-8")).text
    assert text.index(first) < text.index("Fewer bits") < text.index(results.notes[-1])
    for name, arm in results.arms.items():
        tokens = arm.bytes_trained / results.arms["bpe"].bytes_per_unit
        assert results.scale[name].tokens_per_parameter == pytest.approx(tokens / arm.parameters)


def test_xz_compresses_the_scored_text(run, tmp_path):
    (tmp_path / "text").write_text(text := prose(700, 300))
    expected = 8 * len(lzma.compress(text.encode(), preset=9)) / len(text)
    assert hchunk.evaluate(run / "bpe", tmp_path / "text").xz_bits_per_byte == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "score", "expected"),
    [
        ({}, 1, []),
        ({"parameters": 9_000_000, "embedding_parameters": 0}, 1, ["too small"]),
        ({"tokens_per_parameter": 2}, 1, ["tokens per parameter (a 2)"]),
        ({"embedding_parameters": 95_000_000}, 1, ["tables (a 95%)"]),
        ({}, 3, ["That beats a"]),
    ],
)
def test_a_note_says_when_a_model_predicts_little(changes, score, expected):
    scale = Scale(parameters=10**8, embedding_parameters=10**7, flops=1e18, tokens_per_parameter=20).replace(**changes)
    said = list(notes({"a": score}, {"a": scale}, 2.5))
    assert len(said) == len(expected)
    assert all(part in note for part, note in zip(expected, said, strict=True))


@pytest.mark.parametrize(("a", "b"), [("x", "y"), ("y", "x")])
def test_each_group_names_its_own_leader_whichever_arm_wins_and_whichever_way_the_pair_is_stored(a, b):
    def verdict(**scores):
        gap, arms = scores[a] - scores[b], {name: {"bits_per_byte": n, "bytes_scored": 9} for name, n in scores.items()}
        pair = {"a": a, "b": b, "difference": gap, "low": gap - 0.1, "high": gap + 0.1, "covers": "held-out sample"}
        return {"arms": arms, "comparisons": [pair], "withheld": [], "warnings": []}

    groups = {"one": verdict(x=2, y=3), "two": verdict(x=5, y=4), "three": verdict(x=2.05, y=2)}
    lines = as_text(
        results_view(Verdicts.parse(migrations.results(verdict(x=2, y=2.5) | {"groups": groups})))
    ).splitlines()
    assert lines[0] == "Winner: x, with 2.0000 bits per byte. y needs 25.0% more."
    assert {
        "one 9 2.0000 3.0000 x leads 50.0% ± 5.0%",
        "two 9 5.0000 4.0000 y leads 25.0% ± 2.5%",
        "three 9 2.0500 2.0000 level 2.5% ± 5.0%",
    } <= {" ".join(line.split()) for line in lines}


def test_only_the_largest_groups_are_shown(monkeypatch):
    monkeypatch.setattr("hchunk.report.breakdowns.MAX_PARTS", 2)
    parts = {str(n): {"arms": {"a": {"bytes_scored": n, "bits_per_byte": 1}}, "comparisons": []} for n in (7, 5, 9)}
    (shown,) = breakdowns(Verdicts.parse(migrations.results({"arms": {"a": {}}, "comparisons": [], "groups": parts})))
    assert ([row[0] for row in shown.rows], "largest 2 of 3" in shown.note) == (["group", "7", "9"], True)


@pytest.mark.parametrize(
    ("difference", "low", "high", "start"),
    [
        (0.1, 0.05, 0.15, "y is better than x: x - y = +0.1000 bits per byte (+5.0%), with a 95% interval of +0.0500"),
        (-0.1, -0.15, -0.05, "x is better than y"),
        (0.1, -0.01, 0.21, "There is no clear difference"),
        (0.1, None, None, "There is no clear difference"),
    ],
)
def test_the_verdict_follows_the_interval(difference, low, high, start):
    comparison = {"a": "x", "b": "y", "difference": difference, "low": low, "high": high, "covers": "held-out sample"}
    results = Verdicts.parse(migrations.results({"arms": {"y": {"bits_per_byte": 2}}, "comparisons": [comparison]}))
    assert pair_sentences(results)[0].startswith(start)
