"""Work that began from a preset's name resumes by the same command, whatever the preset has become."""

import shutil

import pytest

import hchunk
from hchunk import HchunkError
from hchunk.config.loading import presets, read_config
from hchunk.runs import presets as kept
from hchunk.runs.folder import UNFINISHED, identity
from hchunk.support.files import write_json
from hchunk.sweeps import dispatch
from tests.sweeps.test_sweep import SMALL, Inline, no_figures  # noqa: F401

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def preset(config, monkeypatch):
    """The tests' config, as the preset `tiny`. Calling this changes it."""
    monkeypatch.setattr("hchunk.config.loading.presets", lambda: {"tiny": config})
    return lambda: config.write_text(config.read_text().replace("ngram_rows: 2048", "ngram_rows: 99"))


def test_a_run_keeps_its_preset_and_a_new_run_takes_the_new_one(preset, tmp_path):
    first = hchunk.train("tiny", SMALL, out=tmp_path / "run")
    shutil.rmtree(tmp_path / "run/hnet")
    preset()
    again = hchunk.train("tiny", SMALL, out=tmp_path / "run")
    assert again.arms["hnet"].bits_per_byte == first.arms["hnet"].bits_per_byte
    assert hchunk.plan("tiny", SMALL, timed=False).arms["hnet"].parameters == first.arms["hnet"].parameters - 1949 * 16
    with pytest.raises(HchunkError, match=r"differs in: seed \(was 0, now 1\)\."):
        hchunk.train("tiny", [*SMALL, "seed=1"], out=tmp_path / "run")


def test_a_new_run_keeps_the_current_preset_though_its_overrides_hide_how_an_earlier_one_differs(preset, config):
    (config.parent / "earlier").mkdir()
    shutil.copy(config, config.parent / "earlier/tiny.1.yaml")
    preset()
    hchunk.train("tiny", [*SMALL, "arms.hnet=null"], out=config.parent / "run")
    assert (config.parent / "run/tiny.preset.yaml").read_text() == config.read_text()


def test_a_sweep_keeps_its_preset(preset, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "Worker", Inline)
    first = hchunk.sweep("tiny", SMALL, out=tmp_path / "sweep")
    preset()
    assert hchunk.sweep("tiny", SMALL, out=tmp_path / "sweep").points == first.points


@pytest.mark.parametrize("earlier", sorted(presets()["auto"].parent.glob("earlier/*.yaml")), ids=lambda path: path.stem)
def test_a_folder_with_no_copy_gets_the_released_preset_that_it_began_with(earlier, tmp_path):
    name, overrides = earlier.name.split(".")[0], ["seed=3", "flops=7e14"]
    write_json(tmp_path / UNFINISHED, identity(read_config(earlier, overrides), "hash"))
    assert kept.template_for(name, overrides, tmp_path).config(overrides) == read_config(earlier, overrides)
    assert kept.template_for(name, overrides, tmp_path / "new").config(overrides) != read_config(earlier, overrides)


@pytest.mark.parametrize("preset", ["large", "a file"])
def test_a_run_that_began_before_format_6_keeps_what_the_paper_recipe_meant_then(preset, config, tmp_path):
    source, overrides = (config, ["recipe=paper"]) if preset == "a file" else (preset, [])
    then = read_config(source, ["arms.bpe.recipe=plain", "arms.hnet.recipe=plain"])
    stored = identity(then, "hash")
    for arm in stored["arms"].values():
        for key in ("rotary_share", "expansion", "qk_norm", "biases", "norm_epsilon"):
            del arm[key]
    (tmp_path / "old").mkdir()
    write_json(tmp_path / "old" / UNFINISHED, stored, 5)
    resumed, new = (kept.template_for(source, overrides, tmp_path / out).config(overrides) for out in ("old", "new"))
    assert resumed.model_dump() == then.model_dump()
    assert (resumed.arms["hnet"].qk_norm, new.arms["hnet"].qk_norm) == (True, False)
