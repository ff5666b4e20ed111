import csv
import math
import re
from contextlib import nullcontext
from importlib.machinery import PathFinder
from types import SimpleNamespace

import pytest
from lightning_fabric.utilities.rank_zero import rank_zero_only

from hchunk.errors import HchunkError
from hchunk.training.metrics import LOGGERS, StepRecord, check_loggers, last_row, read_metrics, recording
from tests.helpers import arm_keys
from tests.training.trainers import batches, trainer


def test_a_file_from_before_the_loss_columns_gains_them_when_it_is_resumed(tmp_path):
    (tmp_path / "metrics.csv").write_text(",".join(StepRecord._fields) + "\n1,1,1,1,1,8,4,\n2,2,2,2,1,7,4,\n")
    for kept_steps in (1, 2):
        with recording(tmp_path, kept_steps, []) as metrics:
            metrics.record(StepRecord(kept_steps + 1, 2, 2, 2, 1, 6, 4, None), {"ratio": 0.5})
    assert [row.get("ratio_loss") for row in read_metrics(tmp_path)] == [None, 0.5, 0.5]
    assert {len(row) for row in csv.reader((tmp_path / "metrics.csv").read_text().splitlines())} == {9}


ROWS = [StepRecord(step, 10**step, 9, 0.25, 1, 7.5, 4.125, 6.5 if step == 2 else None) for step in (1, 2, 3)]


@pytest.fixture
def written(tmp_path):
    with recording(tmp_path, 0, []) as metrics:
        for row in ROWS:
            metrics.record(row, {"ratio": 1.25e-05})
    return (tmp_path / "metrics.csv").read_text()


def resumed(folder, text):
    """The rows after a fourth step."""
    (folder / "metrics.csv").write_bytes(text.encode(errors="surrogateescape"))
    with recording(folder, 3, []) as metrics:
        metrics.record(ROWS[0]._replace(step=4), {"ratio": 1.25e-05})
    return read_metrics(folder)


def figures(*rows):
    return [{k: v for k, v in row._asdict().items() if v is not None} | {"ratio_loss": 1.25e-05} for row in rows]


@pytest.mark.parametrize("tail", ["", "\0" * 9, "\0" * 9 + "5,1e-05\n"])
def test_a_file_that_is_cut_anywhere_keeps_just_its_whole_rows(tmp_path, written, tail, caplog):
    for cut in range(len(written) + 1):
        caplog.clear()
        whole = max(0, written[:cut].count("\n") - 1)
        assert resumed(tmp_path, written[:cut] + tail) == figures(*ROWS[:whole], ROWS[0]._replace(step=4))
        assert (f"the rows of {3 - whole} of 3 steps are lost" in caplog.text) == (whole < 3)


@pytest.mark.parametrize(
    "saved",
    [
        lambda rows: "\ufeff" + "".join(",".join(row) + "\r\n" for row in rows),
        lambda rows: "\r\n".join(";".join(row).replace("e-05", "E-05") for row in rows),
        lambda rows: "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in [rows[0], *rows[:0:-1], []]),
        lambda rows: "".join("\t".join([*row, "my note"]) + "\n" for row in rows),
        lambda rows: "".join(",".join([*row, '"my note\nin caf\udce9"']) + "\r\n" for row in rows) + ",,,\r\n",
    ],
    ids=["a mark and CRLF", "semicolons", "quoted and sorted", "tabs and a column of notes", "long notes in cp1252"],
)
def test_a_file_that_a_spreadsheet_saved_loses_nothing(tmp_path, written, saved, caplog):
    text = saved([line.split(",") for line in written.splitlines()])
    assert (resumed(tmp_path, text), caplog.text) == (figures(*ROWS, ROWS[0]._replace(step=4)), "")
    assert (tmp_path / "metrics.csv").read_bytes().count(b"my note") == text.count("my note")


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda text: text.replace(",", ";").replace(".", ",").encode(), "line 2: .*'0,25'.* decimal points"),
        (lambda text: text.replace("0.25", '"0,25"').encode(), "line 2: .*'0,25'.* decimal points"),
        (lambda text: text.replace(".", ",").encode(), "line 2: .*one cell for each column"),
        (lambda text: text.replace("1000,", '"1,000",').encode(), "line 4: .*'1,000'"),
        (lambda text: text.replace(",100,", ",,").encode(), 'line 3: .*"flops" is empty'),
        (lambda text: text.replace("seconds", "time").encode(), 'line 1: .*no column "seconds"'),
        (lambda text: text.encode("utf-16"), "line 1: .* UTF-8"),
    ],
    ids=["decimal commas", "quoted commas", "bare commas", "thousands", "an empty cell", "a renamed column", "UTF-16"],
)
def test_a_file_that_cannot_be_read_is_neither_plotted_nor_overwritten(tmp_path, written, saved, cause, caplog):
    (path := tmp_path / "metrics.csv").write_bytes(saved(written))
    assert read_metrics(tmp_path) == []
    assert re.search(f"metrics.csv, {cause}", caplog.text)
    with pytest.raises(HchunkError, match=cause), recording(tmp_path, 3, []):
        pass
    assert path.read_bytes() == saved(written)


def test_each_arm_has_a_column_for_each_of_its_losses(run):
    assert list(read_metrics(run / "bpe")[-1]) == list(StepRecord._fields)
    assert list(read_metrics(run / "hnet")[-1]) == [*StepRecord._fields, "ratio_loss", "guidance_loss"]


@pytest.mark.parametrize("micro_batch", [1, 16])
def test_a_loss_is_its_weighted_mean_over_the_whole_step(micro_batch):
    # While the router's share of starts is the target's, the ratio loss is 1 whatever the probabilities.
    arm = arm_keys("C", 1) | {"chunker": {"bytes_per_chunk": 3, "ratio_weight": 0.25}}
    ours = trainer(arm, training={"micro_batch": micro_batch})
    assert ours.step(next(batches(ours.model)), 0).auxiliary["ratio"] == pytest.approx(0.25)

    ours = trainer(arm_keys("C", 1, "entropy"), training={"micro_batch": micro_batch})
    ours.model.network.stage.chunker.head.weight.data.zero_()
    sizes = [window.size for window in next(batches(ours.model))]
    expected = math.log(256) * (1 - len(sizes) / sum(sizes))
    assert ours.step(next(batches(ours.model)), 0).auxiliary == {"entropy_model": pytest.approx(expected)}


@pytest.mark.parametrize("package", ["tensorboard", "tensorboardX"])
def test_either_package_serves_tensorboard_but_a_bare_folder_does_not(package, tmp_path, monkeypatch):
    monkeypatch.setattr("hchunk.training.metrics.find_spec", lambda name: PathFinder.find_spec(name, [str(tmp_path)]))
    (tmp_path / package).mkdir()
    with pytest.raises(HchunkError, match=r"pip install tensorboardX$"):
        check_loggers(["tensorboard"])
    (tmp_path / package / "__init__.py").touch()
    check_loggers(["tensorboard"])


def test_a_task_that_trains_alone_logs_whatever_its_rank_in_the_launcher(tmp_path, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)  # As Fabric sets it from SLURM_PROCID.
    (tmp_path / "arm").mkdir()
    with recording(tmp_path / "arm", 0, ["tensorboard"]) as metrics:
        metrics.record(StepRecord(1, 2, 2, 2, 1, 6, 4, None), {})
    (events,) = (tmp_path / "tensorboard/arm").iterdir()
    assert b"train_bits_per_byte" in events.read_bytes()


def test_wandb_carries_on_a_resumed_arms_run(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb", reason="needs the extra wandb, as `make test-lowest` has")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    (tmp_path / "arm").mkdir()
    for kept_steps in (0, 1):
        with recording(tmp_path / "arm", kept_steps, ["wandb"]) as metrics:
            metrics.record(StepRecord(kept_steps + 1, 2, 2, 2, 1, 6, 4, None), {f"part{kept_steps}": 0.5})
    wandb.teardown()
    files = sorted((tmp_path / "wandb").glob("offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert b"part1_loss" in files[-1].read_bytes()


@pytest.mark.parametrize("error", [None, HchunkError("diverged"), KeyboardInterrupt(), SystemExit(143)])
def test_wandb_is_told_whether_an_arm_ended_well(tmp_path, monkeypatch, error):
    codes = []
    logger = SimpleNamespace(experiment=SimpleNamespace(finish=lambda exit_code: codes.append(exit_code)))
    monkeypatch.setitem(LOGGERS, "wandb", ([], lambda *_: logger))
    with pytest.raises(type(error)) if error else nullcontext(), recording(tmp_path, 0, ["wandb"]):
        if error:
            raise error
    assert codes == [1 if error else 0]


def test_progress_shows_a_mean_loss_and_the_last_validation_score_and_a_resume_changes_neither(tmp_path):
    rows = [StepRecord(step, step, 9, 1, 1, step % 7, 4, 2.5 if step == 30 else None) for step in range(1, 602)]
    with recording(tmp_path, 0, []) as metrics:
        lines = [metrics.record(row, {}) or str(metrics.recent) for row in rows]
    assert lines[0] == "step 1, 1.000 bits per byte, 4.00 bytes per unit"
    for step, count in ((40, 4), (600, 50)):
        loss = sum(row.train_bits_per_byte for row in rows[step - count : step]) / count
        assert lines[step - 1].startswith(f"step {step}, {loss:.3f} bits per byte (2.500 on validation)")
    with recording(tmp_path, 590, []) as metrics:
        metrics.record(rows[590], {})
    assert str(metrics.recent) == lines[590]


@pytest.mark.parametrize("tail_bytes", [100, 10_000])
def test_the_last_row_is_that_of_the_whole_file_wherever_it_is_cut(tmp_path, written, monkeypatch, tail_bytes):
    monkeypatch.setattr("hchunk.training.metrics.TAIL_BYTES", tail_bytes)
    for end in range(len(written) + 1):
        (tmp_path / "metrics.csv").write_text(written[:end])
        assert last_row(tmp_path) == [None, *read_metrics(tmp_path)][-1]
