"""Whatever stops a run, repeating its command finishes it as if nothing had."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from contextlib import redirect_stderr
from unittest.mock import ANY

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import hchunk
from hchunk import HchunkError
from hchunk.cli import main
from hchunk.model.fused import FusedNetwork
from hchunk.training import checkpoint
from hchunk.training.trainer import Trainer
from tests.helpers import (
    FORMATS,
    ROOT,
    STORED,
    TINY_BPE,
    assert_same_run,
    metrics_of,
    snapshot,
    write_config,
)

pytestmark = pytest.mark.usefixtures("no_plots")

SHORT = ["flops=8e8", "curve.points=1", "arms.bpe.ngram_rows=320"]


@pytest.fixture(scope="module")
def whole(config, tmp_path_factory, no_plots):
    hchunk.train(config, SHORT, out=(out := tmp_path_factory.mktemp("whole")))
    return out


def checkpoints(model):
    """Return the checkpoints in a model's folder, newest first."""
    return sorted(model.glob("checkpoint-*"), reverse=True)


def steps(run, arm):
    return len(metrics_of(run / arm))


@pytest.fixture(scope="module")
def stopped(config, whole, tmp_path_factory, crash_at):
    """Stopped in the second arm, whose last checkpoints are after steps 4 and 6."""
    with crash_at(steps(whole, "bpe") + 8):
        hchunk.train(config, [*SHORT, "checkpoint_every=2"], out=(out := tmp_path_factory.mktemp("stopped")))
    return out


@pytest.fixture
def broken(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


def test_a_resumed_run_repeats_only_the_steps_since_its_checkpoint(config, whole, broken, count_steps):
    assert [path.name[-14:] for path in checkpoints(broken / "hnet")] == ["06.safetensors", "04.safetensors"]
    assert "the run is unfinished" in hchunk.evaluate(broken)["warnings"][0]
    taken = count_steps()
    hchunk.train(config, SHORT, out=broken)
    assert len(taken) == steps(whole, "hnet") - 6
    assert_same_run(broken, whole)


def test_a_finished_arm_leaves_the_device(config, tmp_path, monkeypatch):
    trainers, most, step = weakref.WeakSet(), [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *a: (trainers.add(a[0]), most.append(len(trainers)), step(*a))[2])
    hchunk.train(config, ["flops=2e8"], out=tmp_path / "run")
    assert (set(most), len(trainers)) == ({1}, 0)


KILLER = """
import gc, os, signal, sys
import hchunk, hchunk.runs.train, torch._dynamo
hchunk.runs.results.report_page = lambda *_: ""
config, out, *overrides = sys.argv[1:]
gc.freeze()
# Each child dies just before one change to the folder, and the next child carries on from there.
for change, name in [
    ("os.rename", ".unfinished.json"),
    ("os.rename", ".checkpoint-0000000006"),
    ("os.remove", "checkpoint-0000000003"),
    ("os.rename", ".config.json"),
    ("os.remove", "checkpoint-"),
    ("os.rename", ".checkpoint-0000000009"),
    ("os.rename", ".metrics.csv"),
    ("os.remove", "unfinished.json"),
]:
    def hook(event, arguments):
        if event == change and os.path.basename(arguments[0]).startswith(name):
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        sys.addaudithook(hook)
        hchunk.train(config, overrides, out=out)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL, (change, name)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.end_to_end
def test_sigkill_in_the_middle_of_writing_loses_nothing(config, whole, tmp_path):
    arguments = [sys.executable, "-c", KILLER, config, tmp_path / "run", *SHORT, "checkpoint_every=3"]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    hchunk.train(config, SHORT, out=tmp_path / "run")
    assert_same_run(tmp_path / "run", whole)


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_first_and_then_ends_the_run(config, whole, broken, number, ending, before_step):
    # A shell starts a background job with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    handler, taken = signal.getsignal(number), before_step(2, lambda: signal.raise_signal(number))
    with pytest.raises(ending) as ended:
        hchunk.train(config, SHORT, out=broken)
    assert (getattr(ended.value, "code", 143), signal.getsignal(number)) == (143, handler)
    signal.signal(signal.SIGINT, before)
    assert steps(broken, "hnet") == 8
    hchunk.train(config, SHORT, out=broken)
    assert len(taken) == steps(whole, "hnet") - 6
    assert_same_run(broken, whole)


@pytest.mark.parametrize("nohup", [False, True])
def test_a_run_whose_terminal_closes_saves_its_step_or_under_nohup_goes_on(config, whole, broken, nohup, before_step):
    remote, terminal = os.openpty()
    before_step(2, lambda: (os.close(remote), signal.raise_signal(signal.SIGHUP)))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    with open(terminal, "w") as stream, redirect_stderr(stream), pytest.raises(SystemExit) as ended:
        main(["train", str(config), *SHORT, "--out", str(broken)])
    signal.signal(signal.SIGHUP, before)
    saved = [path.name[-14:] for path in checkpoints(broken / "hnet")]
    if nohup:
        assert_same_run(broken, whole)
    assert (ended.value.code, saved) == ((0, []) if nohup else (129, ["08.safetensors", "06.safetensors"]))


def test_side_files_that_are_cut_or_gone_cost_only_their_own_rows(config, whole, broken, caplog, monkeypatch):
    lines = (broken / "hnet/metrics.csv").read_bytes().splitlines(keepends=True)
    (broken / "hnet/metrics.csv").write_bytes(b"".join(lines[:4])[:-3] + bytes(99))
    (broken / "hnet.history.jsonl").write_bytes(b'{"form' + bytes(99))
    (broken / "bpe/metrics.csv").unlink()
    pages = []
    monkeypatch.setattr("hchunk.runs.results.report_page", lambda *given: pages.append(given) or "</html>")
    hchunk.train(config, SHORT, out=broken)
    assert f"{broken / 'hnet/metrics.csv'}: the rows of 4 of 6 steps are lost" in caplog.text
    assert [row["step"] for row in metrics_of(broken / "hnet")] == [1, 2, *range(7, steps(whole, "hnet") + 1)]
    for name in ("hnet/model.safetensors", "hnet.history.jsonl"):
        assert (broken / name).read_bytes() == (whole / name).read_bytes()
    ((_, shown, metrics, *_),) = pages
    assert [warning.split(":")[0] for warning in shown.warnings[-2:]] == ["bpe/metrics.csv", "hnet/metrics.csv"]
    ends = [rows[-1]["validation_bits_per_byte"] for rows in (metrics["bpe"], metrics_of(whole / "bpe"))]
    assert ends[0] == pytest.approx(ends[1])


DAMAGE = {
    "a flipped bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "cut short": lambda content: content[:999],
    "a type in the header": lambda content: content.replace(b'"F32"', b'"I32"', 1),
    "a key in the header": lambda content: content.replace(b"format_version", b"format_versiom", 1),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(config, whole, broken, caplog, damage):
    newest = checkpoints(broken / "hnet")[0]
    newest.write_bytes(damage(newest.read_bytes()))
    hchunk.train(config, SHORT, out=broken)
    assert f"{newest}: is damaged" in caplog.text
    assert "Using checkpoint-0000000004" in caplog.text
    assert_same_run(broken, whole)


def test_a_checkpoint_of_a_newer_format_is_not_taken_for_a_damaged_one(config, broken):
    newest = checkpoints(broken / "hnet")[0]
    newest.write_bytes(newest.read_bytes().replace(rb"version\": %d" % FORMATS[-1], rb"version\": 99"))
    with pytest.raises(HchunkError, match=r"format_version 99.*Upgrade"):
        hchunk.train(config, SHORT, out=broken)


def test_with_no_whole_checkpoint_nothing_is_deleted(config, broken):
    for path in checkpoints(broken / "hnet"):
        path.write_bytes(b"")
    before = snapshot(broken / "hnet")
    with pytest.raises(HchunkError, match=r"is damaged .* No older one is whole"):
        hchunk.train(config, SHORT, out=broken)
    assert snapshot(broken / "hnet") == before


def test_a_full_disk_keeps_the_last_good_checkpoint(config, whole, broken, monkeypatch):
    def fill(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = set(snapshot(broken / "hnet"))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", fill)
        with pytest.raises(HchunkError, match=r"No space left .* last good checkpoint is .*0006\.safetensors"):
            hchunk.train(config, [*SHORT, "checkpoint_every=2"], out=broken)
    assert set(snapshot(broken / "hnet")) == before
    hchunk.train(config, SHORT, out=broken)
    assert_same_run(broken, whole)


def test_a_loss_that_is_not_finite_is_not_learned_from(config, whole, broken, monkeypatch, before_step):
    with monkeypatch.context() as patch:
        train = FusedNetwork.train

        def poisoned(*arguments, **keys):
            return train(*arguments, **keys)._replace(nats=torch.tensor([torch.nan]))

        before_step(2, lambda: patch.setattr(FusedNetwork, "train", poisoned))
        with pytest.raises(HchunkError, match=r"hnet: the loss is not finite at step 8.*0007-diverged.*muon_lr"):
            hchunk.train(config, SHORT, out=broken)
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoints(broken / "hnet")[0]).values())
    hchunk.train(config, SHORT, out=broken)
    assert_same_run(broken, whole)


@pytest.mark.slow
def test_early_divergence_leaves_the_folder_free_for_other_settings(config, whole, tmp_path, caplog):
    caplog.set_level("INFO", "hchunk")
    for resumed in (False, True):
        with pytest.raises(HchunkError, match=r"bpe: the (loss|gradient) is not finite at step"):
            hchunk.train(config, [*SHORT, "training.adamw_lr=1e30"], out=tmp_path / "run")
        assert ("Resuming bpe" in caplog.text) == resumed
    hchunk.train(config, SHORT, out=tmp_path / "run")
    assert_same_run(tmp_path / "run", whole)


def test_an_arm_that_diverges_early_can_be_changed_without_training_the_others_again(config, whole, tmp_path):
    with pytest.raises(HchunkError, match=r"hnet: the .* arms\.hnet\.training"):
        hchunk.train(config, [*SHORT, "arms.hnet.training.adamw_lr=1e30"], out=tmp_path / "run")
    before = snapshot(tmp_path / "run/bpe")
    hchunk.train(config, SHORT, out=tmp_path / "run")
    assert snapshot(tmp_path / "run/bpe") == before | {"README.md": ANY}  # The card comes with the run's results.
    assert_same_run(tmp_path / "run", whole)


def test_the_effort_and_the_logging_may_change(config, whole, broken):
    changes = ["arms.hnet.training.micro_batch=3", "training.activation_checkpointing=true", "loggers=tensorboard"]
    hchunk.train(config, [*SHORT, *changes, "strategy=single", "curve.points=4"], out=broken)
    ours, theirs = (metrics_of(folder / "hnet") for folder in (broken, whole))
    assert ours[-1]["validation_bits_per_byte"] == pytest.approx(theirs[-1]["validation_bits_per_byte"], rel=1e-3)

    from tensorboardX.proto.event_pb2 import Event

    (file,) = (broken / "tensorboard/hnet").glob("events.*")
    content, logged = file.read_bytes(), {}
    while content:
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        for value in event.summary.value:
            logged[value.tag, event.step] = value.simple_value
    logged = {step: value for (tag, step), value in logged.items() if tag == "train_bits_per_byte"}
    assert logged == pytest.approx({row["step"]: row["train_bits_per_byte"] for row in ours[6:]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("training.muon_lr=0.5", r"differs in: training\.muon_lr \(was 0.02, now 0.5\)"),
        ("arms.hnet.ngram_rows=9", r"differs in: arms\.hnet\.ngram_rows"),
        ("arms.hnet=null", r"differs in: arms\.hnet\."),
    ],
)
def test_any_other_change_is_refused_with_what_differs(config, whole, stopped, change, message):
    for folder in (whole, stopped):
        before = snapshot(folder)
        with pytest.raises(HchunkError, match=message):
            hchunk.train(config, [*SHORT, change], out=folder)
        assert snapshot(folder) == before


def test_a_changed_corpus_is_refused(tmp_path):
    config = write_config(tmp_path)
    hchunk.train(config, [*SHORT, "arms.hnet=null"], out=tmp_path / "run")
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text(corpus.read_text().replace("e", "a", 40).replace("taxt", "text"))
    with pytest.raises(HchunkError, match="differs in: corpus"):
        hchunk.train(config, [*SHORT, "arms.hnet=null"], out=tmp_path / "run")


def test_a_checkpoint_is_not_resumed_with_other_tokens(config, tmp_path, crash_at):
    source, keys = tmp_path / "tokenizer.json", [*SHORT, "arms.hnet=null", "checkpoint_every=1"]
    source.write_text(TINY_BPE.to_json())
    keys.append(f"arms.bpe.tokenizer={{source: {source}}}")
    with crash_at(2):
        hchunk.train(config, keys, out=tmp_path / "run")
    changed = TINY_BPE.spec
    vocabulary = changed["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    source.write_text(json.dumps(changed))
    with pytest.raises(HchunkError, match="was trained with other tokens"):
        hchunk.train(config, keys, out=tmp_path / "run")


def test_an_arm_can_be_added_and_a_finished_one_is_not_trained_again(config, whole, tmp_path, count_steps):
    hchunk.train(config, [*SHORT, "arms.hnet=null"], out=tmp_path / "run")
    taken = count_steps()
    results = hchunk.train(config, SHORT, out=tmp_path / "run")
    assert (len(taken), len(results["comparisons"])) == (steps(whole, "hnet"), 1)
    assert_same_run(tmp_path / "run", whole)
    before = snapshot(tmp_path / "run")
    assert hchunk.train(config, SHORT, out=tmp_path / "run") == results
    assert snapshot(tmp_path / "run") == before


def test_a_users_folder_is_never_written_to(config, whole):
    with pytest.raises(HchunkError, match="not empty"):
        hchunk.train(config, out=whole / "bpe")


def test_two_runs_cannot_share_a_folder(config, tmp_path):
    with FileLock(tmp_path / "run/.lock"), pytest.raises(HchunkError, match="another run"):
        hchunk.train(config, out=tmp_path / "run")


@pytest.mark.parametrize(
    "version", [pytest.param(one, marks=pytest.mark.slow) if one in (2, 4, 5, 7, 8) else one for one in FORMATS]
)
def test_a_run_that_an_earlier_release_left_unfinished_resumes(version, tmp_path, monkeypatch):
    if version < 8:  # Its figures are those of each window's own tokens.
        monkeypatch.setattr("hchunk.evaluation.scoring.as_arm", lambda model: model)
    run = shutil.copytree(STORED / f"format-{version}-unfinished", tmp_path / "run")
    corpus = shutil.move(run / "corpus.jsonl", tmp_path)  # The run last saw it in /data.
    first_rows = metrics_of(run / "hnet")[:10]
    arms = hchunk.train(run / "config.yaml", [f"data.train={corpus}"], out=run)["arms"]
    assert hchunk.evaluate(run / "bpe").arms["bpe"].bits_per_byte == pytest.approx(arms["bpe"].bits_per_byte)
    assert metrics_of(run / "hnet")[:10] == first_rows
    assert not (run / "hnet/history.jsonl").exists()
    for name, expected in json.loads((run / "expected.json").read_text()).items():
        assert {key: arms[name][key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.gpu
def test_a_checkpoint_from_the_cpu_resumes_on_a_gpu(config, whole, broken):
    expected = json.loads((whole / "results.json").read_text())["arms"]["hnet"]["bits_per_byte"]
    resumed = hchunk.train(config, [*SHORT, "device=cuda"], out=broken)["arms"]["hnet"]
    assert resumed["bits_per_byte"] == pytest.approx(expected, rel=0.02)


def test_an_earlier_releases_run_that_read_every_split_of_a_folder_is_refused_and_loses_nothing(tmp_path):
    run = shutil.copytree(STORED / "format-6-unfinished", tmp_path / "run")
    first, *rest = (run / "corpus.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "corpus.jsonl").mkdir()
    (tmp_path / "corpus.jsonl/test.jsonl").write_bytes(first)
    (tmp_path / "corpus.jsonl/train.jsonl").write_bytes(b"".join(rest))
    for name in ("config.yaml", "unfinished.json"):
        (run / name).write_text((run / name).read_text().replace("/data/", f"{tmp_path}/"))
    before = snapshot(run)
    with pytest.raises(hchunk.HchunkError, match="differs in: corpus"):
        hchunk.train(run / "config.yaml", out=run)
    assert snapshot(run) == before
