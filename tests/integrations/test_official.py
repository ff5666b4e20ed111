"""Official H-Net checkpoints become ordinary models. official.py has the plain loop that they are checked against."""

import argparse
import json
import os
import pickle
import re
import subprocess
import sys
from collections import defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import save_file

import hchunk
from hchunk import HchunkError
from hchunk.config import ArmConfig
from hchunk.config.resolve import resolve
from hchunk.integrations.official_config import PUBLISHED
from hchunk.model.language_model import LanguageModel
from hchunk.model.sequences import pack
from hchunk.model.storage.transfer import resolve_start
from tests.helpers import prose, write_jsonl
from tests.integrations.official import Loop, config_of, shapes, write_checkpoint

TEXT = (prose(0, 14) + "渡船\r\n").encode() + b"\xfe\0"
ONE_STAGE = config_of(["m1", ["T1"], "m1"], [32, 64], mlp=[0, 96], heads=[7, 2], rotary=[99, 16], window=[1023, -1])
TWO_STAGES = config_of(["m1", ["T1m1", ["T2"], "m1T1"], "m1"], [32, 32, 96], rotary=[8, 8, 16], window=[-1, 3, -1])
CONFIGS = {
    "one stage": ONE_STAGE,
    "two stages, with a third of a head turned": TWO_STAGES,
    "a window for each level": config_of(["T1", ["t1M1", ["T1"], "t1"], "t1"], [32, 64, 64], window=[0, 9, 2]),
    "three stages": config_of(["m1", ["t1", ["m1", ["M1"], "m1"], "m1"], "m1"], [32, 32, 64, 64], rotary=0),
    "a tied head": ONE_STAGE | {"tie_embeddings": True},
    "other Mamba sizes": config_of(["m1", ["m1"], "m1"], [64, 64], d_conv=[2, 3], expand=[1, 3], d_state=[4, 24]),
    "no stage": config_of(["T1m1"], [32], rotary=16, mlp=200),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    write_checkpoint(folder / "source", TWO_STAGES)
    return hchunk.convert(folder / "source", out=folder / "model")


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in CONFIGS), ("one stage", torch.bfloat16)]
)
def test_every_byte_boundary_and_vector_is_that_of_the_official_model(name, dtype, tmp_path):
    loop = Loop(CONFIGS[name], write_checkpoint(tmp_path / "source", CONFIGS[name], dtype))
    model = hchunk.load(hchunk.convert(tmp_path / "source", out=tmp_path / "model"), device="cpu")
    for text in (TEXT, b"Q"):
        assert_allclose(model.score(text).bits, loop.bits(text), rtol=0, atol=2e-4)
        stages = model.module.route(pack([np.array(list(text))], read_last=True))
        assert [chunks.starts.tolist() for chunks in stages] == loop.selected
        offsets = np.arange(-1, len(text))
        for stage, (selected, inner) in enumerate(zip(loop.selected, loop.inner, strict=True)):
            offsets, found = offsets[selected], model.embed(text, stage, shift=0)
            by_start = dict(zip(offsets.clip(min=0).tolist(), inner.tolist(), strict=True))  # The later one wins.
            assert model.boundaries(text, shift=0)[stage] == found.spans[:, 0].tolist() == list(by_start)
            assert_allclose(found.vectors, list(by_start.values()), atol=1e-3)
    new = model.generate(TEXT, 6, temperature=0)
    best = model.module(pack([np.array(list(TEXT + new))])).logits.argmax(1)
    assert list(new) == best[len(TEXT) :].tolist()


def test_the_paper_recipe_is_the_official_model(tmp_path):
    config = config_of(["m1", ["T1"], "m1"], [32, 64], mlp=128, heads=1, rotary=[16, 32], window=1023, d_state=128)
    write_checkpoint(tmp_path, config)
    official = hchunk.load(hchunk.convert(tmp_path, out=tmp_path / "model"))
    keys = {"layout": ["m1", ["W1"], "m1"], "width": [32, 64], "mlp_width": [8, 128], "recipe": "paper"}
    arm = ArmConfig.model_validate(keys | {"chunker": {"bytes_per_chunk": 6}, "start_from": str(tmp_path / "model")})
    ours = LanguageModel.build(resolve_start(arm), None, 8192, "cpu").network
    ours.load_state_dict(official.module.state_dict())
    ids = pack([np.array(list(TEXT))])
    torch.testing.assert_close(ours(ids).logits, official.module(ids).logits)
    with pytest.raises(HchunkError, match=r"which has rotary_share \[0.5, 0.5\], qk_norm False"):
        resolve_start(arm.model_copy(update={"qk_norm": True, "rotary_share": 1}))


@pytest.mark.parametrize(("name", "preset"), [("hnet_1stage_L", "large"), ("hnet_2stage_L", "large-2stage")])
def test_the_large_presets_have_the_published_tensors(name, preset):
    published, ours = (
        {key: weight.shape for key, weight in LanguageModel.build(arm, None, 8192, "meta").network.named_parameters()}
        for arm in (PUBLISHED[name].arm(name), resolve(preset).arms["hnet"])
    )
    assert published == ours


def test_the_commands_take_a_converted_model(converted, run, tmp_path, cli):
    text = write_jsonl(tmp_path / "text.jsonl", [prose(901, 30)])
    alone = json.loads(cli("eval", converted, "--data", text, "--json", "--by", "frequency").stdout)
    bits = hchunk.load(converted).score(prose(901, 30)).bits_per_byte
    assert alone["arms"]["model"]["bits_per_byte"] == pytest.approx(bits)
    assert any("may have been trained on the scored text" in warning for warning in alone["warnings"])
    beside = hchunk.evaluate([converted, run], text)
    assert (set(beside.arms), set(beside.scale)) == ({"bpe", "hnet", "model"}, {"bpe", "hnet"})
    assert repr(beside).startswith("No verdict: model was converted")
    assert cli("boundaries", converted, text, "--out", tmp_path / "page.html").exit_code == 0
    assert cli("boundaries", converted, text, "--against", "words", "--against", run / "bpe").exit_code == 0
    assert "has no BPE to compare with" in cli("boundaries", converted, text, "--against", "bpe").stderr
    assert "Give the text to score with --data" in cli("eval", converted).stderr
    assert "hchunk convert" in cli("generate", converted.parent / "source", "a").stderr


@pytest.mark.usefixtures("no_plots")
def test_a_converted_model_is_fine_tuned_and_its_cost_is_not_made_up(converted, tmp_path):
    texts = [prose(seed, 30) for seed in range(40)]
    keys = {"start_from": converted, "flops": 1.5e9, "context": 64, "training.batch_size": 2, "curve.points": 1}
    results = hchunk.train("finetune", keys | {"training.adamw_lr": 0.003}, data=texts, out=tmp_path / "run")
    stored, untouched = (
        resolve(tmp_path / "run/config.yaml"),
        resolve("finetune", [f"start_from={converted}", "data.train=a"]),
    )
    settings = (config.training_of(config.arms["tuned"]) for config in (stored, untouched))
    assert [(own.optimizer, own.adamw_lr) for own in settings] == [("adamw", 0.003), ("adamw", 1e-4)]
    assert results.arms["tuned"].bits_per_byte < hchunk.load(converted).score(texts[0]).bits_per_byte - 1
    for keys, optimizer in [([], "adamw"), (["training.muon_lr=0.001"], "muon")]:
        again = resolve("finetune", [f"start_from={tmp_path / 'run/tuned'}", "data.train=a", *keys])
        assert again.training_of(again.arms["tuned"]).optimizer == optimizer
    assert results.arms["tuned"].earlier_flops is None
    assert any("which took an unknown number of FLOPs" in warning for warning in results.warnings)


def test_a_file_a_config_and_a_name_on_the_hub_give_the_same_model(converted, hub, tmp_path, cli):
    write_checkpoint(tmp_path / "files", TWO_STAGES, name="hnet_2stage_L")
    config = (tmp_path / "files/config.json").rename(tmp_path / "my.json")
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes())
    hub.add("cartesia-ai/hnet_2stage_L", tmp_path / "files")
    hub.add("someone/other", tmp_path / "files")
    assert "Give one with --config" in cli("convert", "someone/other", "--out", "a").stderr
    assert "hchunk convert someone/other" in cli("generate", "someone/other", "a").stderr
    assert hub.fetched == []
    assert "the config needs [256, 1024]" in cli("convert", "cartesia-ai/hnet_2stage_L", "--out", "a").stderr
    for number, source in enumerate(["files", "files/hnet_2stage_L.pt", "cartesia-ai/hnet_2stage_L"]):
        assert cli("convert", source, "--config", config, "--out", number).exit_code == 0
        for file in ("config.json", "model.safetensors"):
            assert (tmp_path / str(number) / file).read_bytes() == (converted / file).read_bytes()


def test_tensors_that_share_their_memory_and_a_window_without_end_convert(tmp_path):
    config = config_of(["m1", ["T1"], "m1"], [32, 32], window=10**6)
    weights = write_checkpoint(tmp_path, config)
    weights |= {name: weights[name.replace("decoder", "encoder")] for name in weights}
    torch.save(weights, tmp_path / "model.pt")
    bits = hchunk.load(hchunk.convert(tmp_path, out=tmp_path / "out")).score(TEXT).bits
    assert_allclose(bits, Loop(config, weights).bits(TEXT), rtol=0, atol=2e-4)


class RunsCode:
    def __reduce__(self):
        return os.makedirs, ("ran",)


class Options(dict):
    """As Lightning saves hyperparameters."""


class WritesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


def renamed(weights, old, new):
    return {re.sub(old, new, name): tensor for name, tensor in weights.items()}


def doubled(weights):
    return {name: 2 * tensor for name, tensor in weights.items()}


def moments(weights):
    optimizer = torch.optim.AdamW(parameters := [torch.nn.Parameter(tensor.clone()) for tensor in weights.values()])
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    return optimizer.state_dict()


OTHER_THINGS = {
    "args": argparse.Namespace(out=Path("runs"), schedule=partial(pow, 2)),
    "hyper_parameters": Options(rate=np.float64(0.1)),
    "history": defaultdict(deque, loss=deque([2.5, 2.4])),
    "random": [np.random.RandomState(0).get_state(), torch.get_rng_state()],
    "hook": WritesAFile(),
}
AS_TRAINERS_SAVE = {
    "compiled": lambda w: renamed(w, "^", "_orig_mod."),
    "wrapped three times": lambda w: renamed(w, "^", "module._orig_mod.model."),
    "block by block": lambda w: renamed(w, r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module._orig_mod."),
    "beside the optimiser": lambda w: {"model": w, "optimizer": moments(w), "step": torch.tensor(3)},
    "flat, with the optimiser": lambda w: w | {"optimizer": moments(w), "step": 3},
    "beside other objects": lambda w: (
        {"state_dict": renamed(w, "^", "lm.") | {"loss.scale": torch.ones(1)}} | OTHER_THINGS
    ),
    "deep in lists": lambda w: [moments(w), Options(app={"ours": w})],
    "behind an average": lambda w: {"ema": doubled(w), "model_state_dict": renamed(w, "^", "module.")},
    "with an average inside": lambda w: renamed(doubled(w), "^", "ema.") | w,
    "twice": lambda w: renamed(w, "^", "model.") | renamed(w, "^", "model._orig_mod."),
}


@pytest.mark.parametrize("form", AS_TRAINERS_SAVE)
def test_a_checkpoint_converts_as_a_trainer_saved_it_and_none_of_its_code_runs(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = write_checkpoint(tmp_path, ONE_STAGE)
    torch.save(AS_TRAINERS_SAVE[form](weights), "last.ckpt")
    bits = hchunk.load(hchunk.convert("last.ckpt", out="out")).score(TEXT).bits
    assert_allclose(bits, Loop(ONE_STAGE, weights).bits(TEXT), rtol=0, atol=2e-4)
    assert not os.path.exists("ran")


def test_a_trainers_folder_with_safetensors_and_a_tied_head_converts(tmp_path):
    weights = write_checkpoint(tmp_path, config := CONFIGS["a tied head"])
    (tmp_path / "model.pt").unlink()
    save_file(
        {name: tensor for name, tensor in weights.items() if "lm_head" not in name}, tmp_path / "model.safetensors"
    )
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        torch.save({}, tmp_path / name)
    bits = hchunk.load(hchunk.convert(tmp_path, out=tmp_path / "out")).score(TEXT).bits
    assert_allclose(bits, Loop(config, weights).bits(TEXT), rtol=0, atol=2e-4)


MIXER = "backbone.encoder.layers.0.mixer"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights | {"extra": RunsCode()}, r"holds os\.makedirs, .* could run code"),
        (lambda weights: {"a": weights, "b": doubled(weights)}, "several models, at a.embeddings.weight, b.embed"),
        (lambda weights: list(weights.values()), 'no tensor whose name ends in "embeddings.weight"'),
        (lambda weights: weights | {"bias": torch.ones(1)}, r"Extra: bias\.$"),
        (lambda weights: {k: v for k, v in weights.items() if k != f"{MIXER}.D"}, rf"Missing: {MIXER}\.D\.$"),
        (lambda weights: renamed(weights, "backbone", "trunk"), r"Missing: backbone.* more\. Extra: trunk\."),
        (lambda weights: weights | {f"{MIXER}.D": torch.ones(1, 1)}, rf"{MIXER}\.D has the shape \[1, 1\].* \[1\]"),
        (lambda weights: weights | {f"{MIXER}.D": torch.ones(1).long()}, "holds torch.int64"),
        (lambda weights: weights | {f"{MIXER}.D": torch.ones(1) / 0}, "not an ordinary tensor of finite"),
        (lambda weights: weights | {"lm_head.weight": torch.ones(256, 32)}, "differs from embeddings.weight"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(change, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(change(write_checkpoint(tmp_path, CONFIGS["a tied head"])), "model.pt")
    with pytest.raises(HchunkError, match=f"model.pt: .*{message}"):
        hchunk.convert("model.pt", out="out")
    assert sorted(os.listdir()) == ["config.json", "model.pt"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda whole: whole[:-100], "cut short"),
        (lambda whole: b"", "cut short"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda whole: pickle.dumps(RunsCode(), 2), "os.makedirs"),
    ],
)
def test_a_damaged_file_is_named(content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(tmp_path, ONE_STAGE)
    (tmp_path / "model.pt").write_bytes(content((tmp_path / "model.pt").read_bytes()))
    with pytest.raises(HchunkError, match=f"model.pt: .*{message}"):
        hchunk.convert(tmp_path, out="out")
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"routing_cfg": {}}, 'unknown key "routing_cfg"'),
        ({"vocab_size": 512}, "vocab_size: should be 256"),
        ({"arch_layout": ["C1", ["T1"], "m1"]}, 'arch_layout has "C"'),
        ({"d_model": [32]}, "d_model needs an entry for each of the 2 levels"),
        ({"d_model": [48, 64]}, "heads of 64"),
        ({"d_intermediate": [0, 0]}, "d_intermediate: is 0 at level 1"),
        ({"ssm_cfg": {"d_conv": 5}}, "ssm_cfg.d_conv"),
        ({"attn_cfg": {"num_heads": 2, "rotary_emb_dim": 64, "window_size": -1}}, "rotary_emb_dim of 64"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_its_key(change, message, tmp_path):
    (tmp_path / "model.pt").touch()
    (tmp_path / "config.json").write_text(json.dumps(ONE_STAGE | change))
    with pytest.raises(HchunkError, match=f"config.json: .*{message}"):
        hchunk.convert(tmp_path, out=tmp_path / "out")


def test_a_folder_in_use_is_kept_and_a_failed_write_leaves_nothing(converted, tmp_path, monkeypatch):
    with pytest.raises(HchunkError, match="is not empty"):
        hchunk.convert(converted.parent / "source", out=converted)
    monkeypatch.setattr("hchunk.model.storage.folder.write_json", lambda *_: open("/no/such/folder"))  # noqa: SIM115
    with pytest.raises(FileNotFoundError):
        hchunk.convert(converted.parent / "source", out=tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("to", ["hchunk", "transformers"])
def test_a_convert_that_runs_out_of_room_names_the_file_and_can_be_run_again(converted, to, tmp_path):
    resource, source = pytest.importorskip("resource"), converted.parent / "source"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(HchunkError, match=r"out/model\.safetensors"):
            hchunk.convert(source, out=tmp_path / "out", to=to)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "out") == []
    assert (hchunk.convert(source, out=tmp_path / "out", to=to) / "config.json").is_file()


def test_a_folder_that_cannot_be_made_is_named(converted):
    with pytest.raises(HchunkError, match=r"config\.json/out: cannot be made"):
        hchunk.convert(converted, out=converted / "config.json/out")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of peak memory")
def test_the_large_shape_converts_in_its_own_size_and_a_gibibyte(tmp_path):
    config = config_of(["m4", ["T22"], "m4"], [1024, 1536], mlp=[0, 4096], d_state=128)
    torch.save(
        {name: torch.ones(shape) for name, shape in shapes(config).items()}, file := tmp_path / "hnet_1stage_L.pt"
    )
    script = "import sys, hchunk; hchunk.convert(sys.argv[1], out=sys.argv[2]); print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", script, file, tmp_path / "model"], text=True)
    assert int(status.partition("VmHWM:")[2].split()[0]) * 1024 < file.stat().st_size + 2**30
