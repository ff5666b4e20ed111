import csv
import importlib
import json
import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import hchunk
from hchunk import HchunkError
from hchunk.cli import main
from hchunk.config.trees import as_text, overridden
from hchunk.runs.folder import run_of
from hchunk.support import progress, workers
from hchunk.sweeps import dispatch, jobs
from hchunk.sweeps.dispatch import Devices, Launcher
from hchunk.sweeps.points import choices
from hchunk.training.paths.setup import Setup
from tests.helpers import SHALLOW, SMALL, STORED_RUN, Inline, prose, shake, write_config, write_jsonl
from tests.support.test_workers import variable


def test_values_may_hold_commas_and_one_value_is_a_plain_override():
    found = choices(["a=[1,2],[3, 4]", "path=bob's, al's", "b={x: [1,2], y: '}'},\"p,q\"", "c=[5,6]"], None)
    assert len(found) == 8
    assert overridden({}, found[0].overrides) == {
        "a": ["1", "2"],
        "path": "bob's",
        "b": {"x": ["1", "2"], "y": "}"},
        "c": ["5", "6"],
    }
    assert overridden({}, found[-1].overrides)["b"] == "p,q"
    assert found[-1].varied == ["a=[3, 4]", "path=al's", 'b="p,q"']


VALUES = st.recursive(
    st.text("ab,[]{}'\"\\: ", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)


@given(st.lists(VALUES, min_size=1, max_size=3, unique_by=json.dumps))
def test_any_values_come_back_whole(values):
    found = choices([f"key={','.join(map(json.dumps, values))}"], None)
    assert [overridden({}, choice.overrides)["key"] for choice in found] == values


def test_each_trial_meets_the_whole_grid_and_wins_over_a_plain_override(tmp_path):
    (trials := tmp_path / "trials.yaml").write_text("- {flops: 1e9, a.width: [8, 16]}\n- {a: null}\n")
    found = [overridden({}, choice.overrides) for choice in choices(["seed=0,1", "flops=5"], trials)]
    assert found[1:3] == [
        {"seed": "1", "flops": "1e9", "a": {"width": ["8", "16"]}},
        {"seed": "0", "flops": "5", "a": None},
    ]
    with pytest.raises(HchunkError, match=r"trial 2 sets a, which would undo the sweep over a\.heads"):
        choices(["a.heads=1,2"], trials)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("seed=0, 1", "a value is empty"),
        ("seed", "KEY=A,B,C"),
        ("seed=0 seed=1", "given twice"),
        ("arms.bpe.width=32,33", "multiple of 8. (At arms.bpe.width=33.)"),
        ("flops=1e9,1e3", "too small for one step"),
        ("device=cpu,auto", "cannot be swept"),
        ("strategy=ddp", "one device"),
        ("--jobs 0", "from 1 to"),
        ("--trials {config}", "a YAML list of mappings"),
        (" ".join(f"{key}=1,2,3,4,5,6,7,8,9" for key in "abcd"), "6,561 points, over the limit"),
    ],
)
def test_a_mistake_in_any_point_is_refused_before_anything_is_written(config, tmp_path, arguments, message, cli):
    done = cli("sweep", config, *SMALL[1:], *arguments.format(config=config).split(), "--out", tmp_path / "out")
    assert (done.exit_code, message in done.stderr, (tmp_path / "out").exists()) == (2, True, False)


@pytest.fixture(scope="module")
def grown(tmp_path_factory, no_figures, cli):
    """A sweep inside its own corpus's folder: two rates and one that diverges, and then a second seed of one."""
    folder, trained, train_arms = tmp_path_factory.mktemp("sweep"), [], jobs.train_arms
    config, out = write_config(folder), folder / "out"
    write_jsonl(folder / "corpus.jsonl", [prose(seed, 10) for seed in range(300)])
    test = write_jsonl(tmp_path_factory.mktemp("test") / "test.jsonl", [prose(seed, 30) for seed in range(800, 812)])
    fixed = [*SHALLOW, f"data.train={folder}/**/*.jsonl", f"data.test={test}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "Worker", Inline)
        patch.setattr(
            jobs, "train_arms", lambda *given: (trained.extend(arm.name for arm in given[0]), train_arms(*given))
        )
        first = cli("sweep", config, *fixed, "arms.bpe.training.adamw_lr=1e37,0.006,1e-5", "--out", out, "--jobs", 2)
        second = hchunk.sweep(config, [*fixed, "seed=0,1", "arms.bpe.training.adamw_lr=6e-3"], out=out)
    return SimpleNamespace(out=out, first=first, second=second, trained=trained, test=test)


def test_a_failed_point_loses_no_other_and_no_model_is_trained_twice(grown):
    assert grown.first.exit_code == 1
    assert "Failed: flops=1e8,bpe.adamw_lr=1e37,seed=0. bpe: the " in grown.first.stdout
    assert sorted(grown.trained) == ["bpe"] * 4 + ["hnet"] * 2
    assert [(point.folder, point.error) for point in grown.second.points] == [
        ("flops=1e8,bpe.adamw_lr=0.006,seed=0", None),
        ("flops=1e8,seed=1", None),
    ]


def test_the_corpus_is_announced_once_and_status_tells_of_the_finished_sweep(grown):
    assert grown.first.stderr.count("Reading the corpus") == 1
    found = hchunk.status(grown.out)
    best = {row.arm: row.bits_per_byte for row in grown.second.ranking if row.rank == 1}
    assert {row.arm: row.bits_per_byte for row in found.standings} == best
    assert (found.state, found.finished, found.total) == ("finished", 3, 4)  # The first grid's failure is left.


def test_status_of_a_stopped_sweep_pools_seeds_as_the_ranking_does(grown, tmp_path):
    out = shutil.copytree(grown.out, tmp_path / "out")
    os.utime(out / "sweep.json", (0, 0))  # A copy need not keep the files' times.
    finished = hchunk.status(out)
    (out / "sweep.json").write_text('{"format_version": 1}')
    stopped = hchunk.status(out)
    assert (finished.state, stopped.state) == ("finished", "stopped")
    assert stopped.standings == [pytest.approx(row) for row in finished.standings]


def test_the_result_is_what_the_folder_holds(grown):
    assert json.loads((grown.out / "sweep.json").read_text()) == grown.second
    assert list(grown.second) == [
        "format_version",
        "winner",
        "withheld",
        "split",
        "points",
        "ranking",
        "report",
        "warnings",
    ]


def test_the_ranking_is_on_validation_and_the_test_split_is_never_scored(grown):
    assert {(row.arm, row.rank, row.setting, len(row.seeds)) for row in grown.second.ranking} == {
        ("bpe", 1, "training.adamw_lr=0.006", 2),
        ("bpe", 2, "training.adamw_lr=1e-05", 1),
        ("hnet", 1, "", 2),
    }
    run = grown.out / "flops=1e8,bpe.adamw_lr=1e-5,seed=0"
    results = json.loads((run / "results.json").read_text())
    assert (results["split"], "test" in results["corpus"]) == ("validation", False)
    # With `by`, the cached scores are not used.
    afresh = hchunk.evaluate(run / "bpe", split="validation", by="kind")["arms"]["bpe"]["bits_per_byte"]
    with (grown.out / "ranking.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if row["rank"] == "2")
    assert (float(row["validation"]), row["model"]) == (pytest.approx(afresh), f"{run.name}/bpe")


def test_eval_takes_the_sweeps_folder_and_a_report_scores_only_the_best_on_the_test_split(grown, tmp_path):
    results = hchunk.evaluate(grown.out)
    assert len([arm for arm in results["arms"].values() if "seeds" not in arm]) == 5
    assert "The best of many test scores is too good" in results["withheld"][0]
    results = hchunk.evaluate(grown.out, report=tmp_path)
    assert (len(results["arms"]), results["scaling"]["text"]) == (6, "the test split")
    assert results["arms"]["bpe"]["bytes_scored"] == sum(len(prose(seed, 30)) for seed in range(800, 812))


def test_a_cached_score_serves_only_the_same_weights_and_windows(config, tmp_path, caplog, inline_workers, no_figures):
    test = write_jsonl(tmp_path / "test.jsonl", [prose(800, 30)])
    (row,) = hchunk.sweep(config, [*SMALL, "arms.hnet=null", f"data.test={test}"], out=tmp_path / "out").ranking
    model = tmp_path / "out" / row.models[0]
    caplog.set_level("INFO", "hchunk")

    def is_scored(split="validation", **keys):
        caplog.clear()
        hchunk.evaluate(model, split=split, **keys)
        return any(getattr(record, "task", "").startswith("scoring") for record in caplog.records)

    assert [is_scored(), is_scored("test"), is_scored(context=32)] == [False, True, True]
    shake(model)
    with pytest.raises(HchunkError, match="not what this model was saved with"):
        is_scored()
    hchunk.accept(model)
    assert is_scored()


def test_a_borrowed_model_is_known_by_the_rate_that_it_was_trained_at(config, tmp_path, no_figures, inline_workers):
    (trials := tmp_path / "trials.yaml").write_text(
        "- {training.muon_lr: 0.01}\n- {training.muon_lr: 0.04, arms.bpe.training.muon_lr: 0.01}\n"
    )
    found = hchunk.sweep(config, [*SMALL, "arms.hnet=null"], trials=trials, out=tmp_path / "out")
    assert (len(found["points"]), [row["setting"] for row in found["ranking"]]) == (2, [""])


def test_someone_elses_sweep_json_makes_no_sweep(config, tmp_path):
    (theirs := tmp_path / "sweep.json").write_text('{"method": "grid"}')
    assert run_of(shutil.copytree(STORED_RUN, tmp_path / "run") / "bpe") == tmp_path / "run"
    with pytest.raises(HchunkError, match="holds no sweep"):
        hchunk.sweep(config, SMALL, out=tmp_path)
    assert theirs.read_text() == '{"method": "grid"}'


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_process_and_resumes_to_the_same_weights(tmp_path, no_figures):
    config = write_config(tmp_path)
    grid, out = ["flops=3e9", "curve.points=1", "data.max_bytes=10000", "arms.hnet=null"], tmp_path / "out"
    reading, writing = os.pipe()

    def command():
        os.dup2(writing, 2)
        sys.stderr, progress.SECONDS_BETWEEN_LINES = sys.__stderr__, 0
        main(["sweep", str(config), *grid, "--out", str(out), "--jobs", "1"])

    # A fork need not import torch again. The sweep's worker is a process like any other.
    (process := multiprocessing.get_context("fork").Process(target=command, daemon=True)).start()
    os.close(writing)
    with open(reading) as stderr:
        next(line for line in stderr if "bits per byte" in line)
        process.kill()
        assert "Traceback" not in stderr.read()  # It ends only once every process that shares it has.
    process.join()
    (folder,) = out.glob("*/bpe")
    assert (len(list(folder.glob("checkpoint-*"))), (folder / "config.json").exists()) == (1, False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "Worker", Inline)
        hchunk.sweep(config, grid, out=out)
    hchunk.train(config, grid, out=tmp_path / "alone")
    assert (folder / "model.safetensors").read_bytes() == (tmp_path / "alone/bpe/model.safetensors").read_bytes()
    write_jsonl(tmp_path / "corpus.jsonl", [prose(seed, 100) for seed in range(240)])
    with pytest.raises(HchunkError, match="its corpus has changed"):
        hchunk.sweep(config, grid, out=out)


@pytest.fixture
def ctrl_c():
    """Python's own handler, which a process that was started in the background does not have."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_stops_every_worker_and_waits_for_it(config, tmp_path, monkeypatch, ctrl_c):
    events, both = [], threading.Barrier(2, lambda: os.kill(os.getpid(), signal.SIGINT), timeout=60)
    stopped = threading.Event()

    class Interrupted(Inline):
        def run(self, job, advance, relay):
            both.wait()
            assert stopped.wait(60)

        def stop(self):
            events.append("stop")
            stopped.set()

        def wait(self):
            events.append("wait")

    monkeypatch.setattr(dispatch, "Worker", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        hchunk.sweep(config, [*SMALL, "seed=0,1,2"], out=tmp_path / "out", jobs=2)
    assert events == ["stop", "stop", "wait", "wait"]


def test_a_crash_or_an_exception_fails_only_its_own_point_and_the_traceback_is_printed(
    config, tmp_path, monkeypatch, no_figures, cli
):
    (tmp_path / "faulty.py").write_text(
        "import os\n"
        "def work(seed, advance):\n"
        "    if seed == 0:\n"
        "        os.kill(os.getpid(), 9)\n"
        "    raise ValueError('no such router\\nand more')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    faulty = importlib.import_module("faulty")

    class Faulty(workers.Worker):
        def run(self, job, advance, relay):
            seed = job.args[0].point.config.seed
            return job(advance) if seed == 2 else super().run(partial(faulty.work, seed), advance, relay)

    monkeypatch.setattr(dispatch, "Worker", Faulty)
    done = cli("sweep", config, *SMALL, "arms.hnet=null", "seed=0,1,2", "--out", tmp_path / "out", "--json")
    assert [point["error"] for point in json.loads(done.stdout)["points"]] == [
        "bpe: A worker process ended with status -9, which usually means that memory ran out.",
        "bpe: ValueError: no such router",
        None,
    ]
    assert (done.exit_code, 'faulty.py", line 5, in work\n    raise ValueError' in done.stderr) == (1, True)


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Four GPUs. Another process is on the first, a hidden one fills the second, and a desktop is on the third."""
    (tmp_path / "compute-apps").write_text("GPU-u0, 1\n")
    (tmp_path / "gpu").write_text("GPU-u0, 400, 81559\nGPU-u1, 30000, 81559\nGPU-u2, 600, 8192\nGPU-u3, [N/A], [N/A]\n")
    (tool := tmp_path / "nvidia-smi").write_text(
        f'#!/bin/sh\nname=${{1#--query-}}\n/bin/cat "{tmp_path}/${{name%%=*}}"\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HCHUNK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda number: SimpleNamespace(uuid=f"u{number}", name="H100")
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: (9, 0))
    return tmp_path


def test_gpus_that_others_use_are_not_free(gpus, caplog):
    ours, theirs = Devices("auto", None), Devices("auto", None)
    assert [ours.take(), ours.take(), ours.take(), theirs.take()] == ["cuda:2", "cuda:3", None, None]
    assert [record.levelno for record in caplog.records if "waits" in record.message] == [logging.WARNING]
    (gpus / "compute-apps").write_text("")
    ours.give_back("cuda:3")
    assert ours.take() == "cuda:0"
    assert Devices("cuda:1", None).take() == "cuda:1"


def test_without_nvidia_smi_every_gpu_is_free_up_to_the_jobs(gpus, caplog):
    (gpus / "nvidia-smi").unlink()
    devices = Devices("cuda", 2)
    assert [devices.take() for _ in range(3)] == ["cuda:0", "cuda:1", None]
    assert "nvidia-smi gave no answer" in caplog.text


@pytest.mark.parametrize(("name", "visible"), [("auto", "GPU-u2"), ("cuda:1", "GPU-u1")])
def test_a_worker_sees_only_its_own_gpu_as_the_first(gpus, name, visible):
    launcher, devices = Launcher.of(name, gpus, None, None, []), []

    def job(device):
        devices.append(device)
        return partial(variable, "CUDA_VISIBLE_DEVICES")

    assert (launcher.run(job, print), devices) == (visible, ["cuda:0"])
    assert launcher.slots.take() == f"cuda:{visible[-1]}"


def test_a_points_arms_train_at_once_and_the_last_writes_the_results(config, tmp_path, monkeypatch, no_figures):
    """Each arm waits until the other is training too. Meanwhile, `train` may not enter their folder."""
    keys, checked, written, train_arms = [*SHALLOW, "rival=false"], [], [], jobs.train_arms

    def intrude():
        (folder,) = tmp_path.glob("out/flops*")
        with pytest.raises(HchunkError, match="another run is training"):
            hchunk.train(config, keys, out=folder)

    both = threading.Barrier(2, intrude, timeout=60)

    def train_together(*given):
        Inline.turn.release()
        try:
            both.wait()
        finally:
            Inline.turn.acquire()
        train_arms(*given)

    choose_setup, write_results = jobs.choose_setup, jobs.write_results
    monkeypatch.setattr(dispatch, "Worker", Inline)
    monkeypatch.setattr(jobs, "train_arms", train_together)
    monkeypatch.setattr(jobs, "write_results", lambda *given: written.append(write_results(*given)))
    monkeypatch.setattr(
        jobs,
        "choose_setup",
        lambda arms, *more: checked.append([arm.name for arm in arms]) or choose_setup(arms, *more),
    )
    (point,) = hchunk.sweep(config, keys, out=tmp_path / "out", jobs=2).points
    assert (point.error, [list(results.arms) for results in written]) == (None, [["bpe", "hnet"]])
    assert sorted(checked) == [["bpe", "hnet"], ["hnet", "bpe"]]  # So each compiles its own arm.
    folder = tmp_path / "out" / point.folder
    assert [*folder.glob("*.lock"), *folder.glob("unfinished.json")] == []


def test_a_points_second_arm_takes_the_precision_of_its_first(
    config, tmp_path, monkeypatch, no_figures, inline_workers
):
    """The first arm fails before its first checkpoint, on a path that has another precision than the second finds."""
    offers, trained = ["bfloat16", "float32"], []

    def choose_setup(arms, world, begun):
        return begun or Setup(device_type="cpu", path="reference", precision=offers.pop(0))

    def fail(arms, folder, world, setup):
        trained.append(setup.precision)
        raise HchunkError("it failed")

    monkeypatch.setattr(jobs, "choose_setup", choose_setup)
    monkeypatch.setattr(jobs, "train_arms", fail)
    hchunk.sweep(config, SHALLOW, out=tmp_path / "out")
    assert trained == ["bfloat16"] * 2


def test_a_sweep_starts_its_longest_jobs_first(config, tmp_path, monkeypatch, inline_workers):
    started = []

    def fail(job, *_):
        started.append(job.point.config.flops)
        raise HchunkError("it failed")

    monkeypatch.setattr(dispatch, "work", fail)
    hchunk.sweep(config, [*SMALL[1:], "arms.hnet=null", "flops=1e8,4e8,2e8"], out=tmp_path / "out")
    assert started == [4e8, 2e8, 1e8]


@pytest.mark.slow
def test_lists_can_be_swept_over_texts_from_python(config, tmp_path, no_figures, inline_workers):
    grid = {"flops": 1e8, "curve.points": 1, "arms.hnet": None, "arms.bpe": {"layout": [["T1"]], "width": [[8], [16]]}}
    tree = yaml.safe_load(config.read_text()) | {"data": {}}
    result = hchunk.sweep(tree, grid, data=[prose(seed, 60) for seed in range(40)], out=tmp_path / "out")
    assert sorted(row.setting for row in result.ranking) == ["width=[16]", "width=[8]"]


@given(
    st.text(st.characters(categories=["L", "P", "S", "Z", "Cc", "Cs", "Cn"])) | st.sampled_from(["null", "no", "1e3"])
)
def test_any_string_in_a_dict_stays_that_string(text):
    assert overridden({}, [("key", text)]) == overridden({}, [f"key={as_text(text, 'key')}"]) == {"key": text}
    (choice,) = choices([f"key={as_text([text, text], 'key')}"], None)
    assert overridden({}, choice.overrides) == {"key": [text, text]}


@pytest.mark.slow
def test_a_way_of_reading_can_be_swept_but_never_changes_unasked(config, tmp_path, inline_workers, no_figures):
    letters = random.Random(0)
    (dna := tmp_path / "a.fa").write_text(
        "".join(f">{n}\n{''.join(letters.choices('ACGTacgt', k=200))}\n" for n in range(60))
    )
    grid, out = [*SHALLOW, f"data.train={dna}", "arms.hnet=null"], tmp_path / "out"
    hchunk.sweep(config, [*grid, "data.fasta.upper=false"], out=out)
    with pytest.raises(HchunkError, match=r"differs in: data.fasta.upper \(was False, now True\)"):
        hchunk.sweep(config, grid, out=out)
    assert (
        len({point.folder for point in hchunk.sweep(config, [*grid, "data.fasta.upper=true,false"], out=out).points})
        == 2
    )
