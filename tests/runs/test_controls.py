"""`controls=true` adds arms that are the H-Net in all but the chunker."""

import random
import re
from itertools import pairwise

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.config.resolve import resolve
from hchunk.config.trees import dump_yaml
from hchunk.runs.identity import differences
from tests.helpers import STORED_RUN, plan_of, prose, snapshot, write_jsonl
from tests.runs.test_verdict import QUICK, genes

pytestmark = pytest.mark.usefixtures("no_figures")

TWO_STAGES = "arms.hnet.layout=[C1, [C1, [T1], C1], C1]"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """The overrides of a tiny `auto`, for each kind of text."""
    folder, characters = tmp_path_factory.mktemp("corpora"), [chr(0x4E00 + number) for number in range(300)]
    texts = {
        "prose": lambda seed: prose(seed, 60),
        "dna": genes,
        "chinese": lambda seed: "".join(random.Random(seed).choices(characters, k=100)),
    }
    return {
        name: [*QUICK, f"data.train={write_jsonl(folder / f'{name}.jsonl', map(text, range(150)))}"]
        for name, text in texts.items()
    }


def planned(keys, *overrides):
    return plan_of("auto", *keys, "controls=true", *overrides)


def space_rate(windows, longest):
    """The bytes per chunk of the space rule with a longest chunk. A window's first position is its start symbol."""
    chunks = 0
    for window in windows:
        starts = [0, *(found.end() + 1 for found in re.finditer(rb"[a-z](?=[^a-z])", window[:-1])), len(window)]
        chunks += sum(-(-(end - start) // longest) for start, end in pairwise(starts))
    return sum(map(len, windows)) / chunks


@pytest.mark.parametrize(
    "changes",
    [
        ["arms.hnet.chunker={bytes_per_chunk: 3.4, pooling: max, guidance: 0.5}", "arms.hnet.training.muon_lr=0.011"],
        pytest.param(["recipe=lookup"], marks=pytest.mark.slow),
        pytest.param([TWO_STAGES], marks=pytest.mark.slow),
    ],
)
def test_a_control_is_the_hnet_but_for_its_chunker_and_a_saved_config_needs_no_key(keys, changes, tmp_path):
    plan = planned(keys["prose"], *changes)
    hnet, arms = plan.arms["hnet"], plan.config.arms
    assert list(arms) == ["bpe", "hnet", "stride", "space"]
    for name in ("stride", "space"):
        changed = {key.split()[0] for key in differences(arms["hnet"].model_dump(), arms[name].model_dump())}
        assert {key.split(".")[0] for key in changed} == {"chunker", "ngram_rows"}
        assert (arms[name].chunker.kind, arms[name].chunker.pooling) == (name, arms["hnet"].chunker.pooling)
        assert abs(plan.arms[name].model.sizes().parameters - hnet.model.sizes().parameters) <= 4  # half a row
    assert plan.arms["stride"].bytes_per_unit == hnet.bytes_per_unit
    (saved := tmp_path / "saved.yaml").write_text(dump_yaml(plan.config.model_dump()))
    assert "controls" not in saved.read_text().replace(str(tmp_path.parent), "")
    again = plan_of(saved, "controls=true")
    assert (again.config.model_dump(), again.warnings) == (plan.config.model_dump(), [])


@pytest.mark.parametrize("rate", [3.9, *(pytest.param(rate, marks=pytest.mark.slow) for rate in (2.5, 5.5))])
def test_the_space_rule_cuts_words_no_more_than_it_must_to_come_near_the_rate(keys, rate):
    plan = planned(keys["prose"], f"arms.hnet.chunker.bytes_per_chunk={rate}")
    rates = [space_rate(plan.corpus.sample, longest) for longest in range(2, 12)]
    assert plan.arms["space"].bytes_per_unit == pytest.approx(max(found for found in rates if found <= 1.2 * rate))


@pytest.mark.parametrize(("text", "reason"), [("dna", "too few spaces"), ("chinese", "chunks of 3.0 bytes")])
def test_space_is_left_out_where_it_finds_no_words_and_the_plan_says_so(keys, text, reason):
    plan = planned(keys[text])
    assert list(plan.arms) == ["bpe", "hnet", "stride"]
    assert any("hnet gets no space control" in warning and reason in warning for warning in plan.warnings)


@pytest.mark.slow
def test_hnets_share_controls_if_only_their_routers_differ_and_a_taken_name_is_left_alone(keys):
    others = ["arms.guided.chunker.guidance=0.5", "arms.short.chunker.bytes_per_chunk=3"]
    arms = planned(keys["prose"], *others, "arms.Stride.chunker={kind: stride, bytes_per_chunk: 3}").config.arms
    assert list(arms)[4:] == ["Stride", "hnet-stride", "space", "short-space"]
    assert [arms[name].chunker.bytes_per_chunk for name in ("Stride", "hnet-stride")] == [3, 5]


@pytest.mark.slow
def test_controls_that_cannot_be_fair_are_refused(keys, monkeypatch):
    with pytest.raises(HchunkError, match=r"controls: no arm has chunker\.kind=learned"):
        planned(keys["prose"], "arms.hnet=null")
    with pytest.raises(HchunkError, match="controls: hnet starts from a trained model"):
        planned(keys["prose"], f"arms.hnet.start_from={STORED_RUN / 'hnet'}")
    # A stride has no router to pay for, so it reads more text than the H-Net.
    alone = [*keys["prose"], "arms.bpe=null"]
    flops = 0.99 * 4 / (plan := plan_of("auto", *alone)).arms["hnet"].length[1] * plan.config.flops
    with pytest.raises(HchunkError, match=r"cost the run its verdict\. s\w+ trains for 4\.\d epochs"):
        planned(alone, f"flops={flops}")
    monkeypatch.setattr("hchunk.runs.planning.MAX_ARMS", 3)
    with pytest.raises(HchunkError, match="over the limit of 3 arms"):
        planned(keys["prose"])


def test_controls_leave_the_other_arms_and_the_rival_as_they_were(keys, tmp_path):
    matched = [*keys["prose"], "arms.bpe.ngram_rows=match"]
    without, both = plan_of("auto", *matched).with_rival(tmp_path), planned(matched).with_rival(tmp_path)
    assert list(both.arms) == ["bpe", "hnet", "stride", "space", "unigram"]
    assert all(both.config.arms[name] == arm for name, arm in without.config.arms.items())


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True])
def test_a_finished_run_trains_only_its_controls_and_one_that_contends_brings_the_rival(
    keys, tmp_path, monkeypatch, saved
):
    monkeypatch.setattr("hchunk.runs.results.bytes_contend", lambda _, names: "space" in names)
    hchunk.train("auto", keys["prose"], out=tmp_path)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/model.safetensors")}
    config, overrides = (tmp_path / "config.yaml", []) if saved else ("auto", keys["prose"])
    results = hchunk.train(config, [*overrides, "controls=true"], out=tmp_path)
    assert list(results.arms) == list(resolve(tmp_path / "config.yaml").arms)
    assert list(results.arms) == ["bpe", "hnet", "stride", "space", "unigram"]
    assert (len(before), before) == (2, {path: path.stat().st_mtime_ns for path in before})
    files = snapshot(tmp_path)
    assert hchunk.train("auto", [*keys["prose"], "controls=true"], out=tmp_path) == results
    assert snapshot(tmp_path) == files


@pytest.mark.slow
def test_a_sweep_can_vary_controls(keys, tmp_path, inline_workers):
    grid = [*keys["prose"], "rival=false", "controls=false,true"]
    points = hchunk.sweep("auto", grid, out=tmp_path, jobs=1).points
    assert [len(resolve(tmp_path / point.folder / "config.yaml").arms) for point in points] == [2, 4]


def test_a_study_refuses_controls(keys, tmp_path):
    with pytest.raises(HchunkError, match="controls: a study tunes"):
        hchunk.study("auto", [keys["prose"][-1], "controls=true"], hours=1, out=tmp_path)
