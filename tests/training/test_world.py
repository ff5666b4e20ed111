"""Two processes on the CPU, against one."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hchunk
from hchunk.config.loading import read_config
from hchunk.training.metrics import read_metrics
from hchunk.training.world import find_world
from tests.helpers import write_config

# Three windows a step, so that the processes' shares are uneven and a micro-batch can be empty.
KEYS = [
    "flops=2.5e8",
    "arms.bpe.recipe=lookup",  # In the H-Net, its larger rounding errors would flip a start that is nearly tied.
    "curve.points=1",
    "training={batch_size: 3, weight_decay: 0.1}",
    "arms.hnet.layout=[C1, [m1, [T1], C1], W1]",
    "arms.hnet.width=[16, 16, 24]",
    "arms.hnet.state_size=4",
    "arms.hnet.chunker.bytes_per_chunk=3",
    "arms.bpe.tokenizer.vocab_size=301",
]

WORKER = """
import gc, json, os, signal, sys, torch, hchunk.runs.results, hchunk.training.selection
from hchunk.training.trainer import Trainer
from hchunk.training.buckets import Buckets
from dataclasses import replace

config, folder, *keys = sys.argv[1:]
second, steps, step, capacity = os.environ["SLURM_PROCID"] == "1", [], Trainer.step, Buckets.capacity
torch.distributed.init_process_group("gloo", rank=int(second), world_size=2)
gc.freeze()
torch.compile = lambda function, **_: function
hchunk.training.selection._findings = lambda *_: ()
hchunk.runs.results.report_page = lambda *_: ""

def troubled(trainer, *arguments):
    steps.append(trainer)
    if second and trainer.buckets.stages and steps.count(trainer) == 2 and trainer.setup.compiled:  # Only here, once.
        def cramped(buckets, batches):
            Buckets.capacity = capacity
            return replace(capacity(buckets, batches), chunks=(8,) * buckets.stages)
        Buckets.capacity = cramped
    if second and trainer.buckets.stages and steps.count(trainer) == 3:
        signal.raise_signal(signal.SIGTERM)
    return step(trainer, *arguments)

def train(name, *more):
    try:
        return hchunk.train(config, [*keys, *more], out=f"{folder}/{name}")
    except (SystemExit, hchunk.HchunkError) as error:
        return str(error)

seen = {"ddp": train("ddp", "strategy=ddp"), "changed": train("ddp", "strategy=ddp", "seed=1")}
Trainer.step = troubled
sharded = "strategy=fsdp", "training.micro_batch=1", "training.activation_checkpointing=true"
seen["stopped"] = [train("mixed", *sharded), train("mixed", "strategy=ddp", "compile=true")]
seen["redone"], Trainer.step = steps[-1].redone, step
seen["mixed"] = train("mixed", *sharded)
print(json.dumps(seen))
torch.distributed.destroy_process_group()
"""


def slurm(**more):
    return {
        "SLURM_NTASKS": "2",
        "SLURM_JOB_ID": "7",
        "SLURM_NODEID": "0",
        "SLURM_PROCID": "0",
        "SLURM_LOCALID": "0",
    } | more


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def assert_same_within_rounding(run, alone):
    for arm in ("bpe", "hnet"):
        for ours, theirs in zip(read_metrics(run / arm), read_metrics(alone / arm), strict=True):
            # The guidance's targets go from 0 to 1 within 0.01 nats, which magnifies rounding.
            assert ours.pop("guidance_loss", 0) == pytest.approx(theirs.pop("guidance_loss", 0), rel=2e-3)
            assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-4)
    ours, theirs = (json.loads((folder / "results.json").read_text())["arms"] for folder in (run, alone))
    for arm, expected in theirs.items():
        for key in ("bits_per_byte", "bytes_scored", "bytes_per_unit", "flops", "bytes_trained", "steps"):
            assert ours[arm][key] == pytest.approx(expected[key], rel=1e-4)


@pytest.mark.usefixtures("no_plots")
def test_two_processes_give_one_processs_result_through_overflow_signals_and_changes_of_strategy(tmp_path):
    config, workers = write_config(tmp_path), []
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SLURM_STEP_NUM_TASKS": "2"}
    try:
        for rank in "01":
            environment = os.environ | slurm(SLURM_PROCID=rank, SLURM_LOCALID=rank, **meeting)
            command, root = [sys.executable, "-c", WORKER, config, tmp_path, *KEYS], Path(__file__).parents[2]
            workers.append(subprocess.Popen(command, env=environment, cwd=root, stdout=subprocess.PIPE))
        hchunk.train(config, KEYS, out=tmp_path / "alone")
        leader, other = (json.loads(worker.communicate(timeout=300)[0]) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert leader["stopped"] == other["stopped"] == ["143", "143"]
    assert leader["redone"] == other["redone"] >= 1
    assert "differs in: seed" in leader["changed"]
    assert "process 0 failed" in other["changed"]
    flagged = [any("unlike set-ups" in warning for warning in leader[name]["warnings"]) for name in ("ddp", "mixed")]
    assert flagged == [False, True]
    assert leader["ddp"]["arms"]["bpe"]["setups"][0].startswith("2 x ")
    assert len(read_metrics(tmp_path / "alone/hnet")) > 6
    for name in ("ddp", "mixed"):
        assert (list(leader[name]["arms"]), other[name]) == (["bpe", "hnet"], {})
        assert_same_within_rounding(tmp_path / name, tmp_path / "alone")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_give_about_one_gpus_result(config, tmp_path, strategy):
    keys = ["device=cuda", "flops=1e10"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "hchunk"]
    subprocess.run([*launcher, "train", config, *keys, f"strategy={strategy}", "--out", tmp_path / "two"], check=True)
    two = json.loads((tmp_path / "two/results.json").read_text())["arms"]
    for name, arm in hchunk.train(config, keys, out=tmp_path / "one")["arms"].items():
        assert two[name]["bits_per_byte"] == pytest.approx(arm["bits_per_byte"], rel=0.03)


TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    ("environment", "strategy", "place"),
    [
        (slurm(), "auto", (0, 1)),
        (slurm(), "ddp", (0, 1)),
        (slurm(SLURM_STEP_NUM_TASKS="1"), "fsdp", (0, 1)),
        (slurm(SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="1"), "auto", (0, 1)),
        (slurm(SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="1"), "ddp", (1, 2)),
        (slurm(SLURM_STEP_NUM_TASKS="2", **TORCHRUN), "auto", (3, 4)),
        (TORCHRUN, "single", (0, 1)),
    ],
)
def test_a_process_waits_only_for_others_that_were_really_started(environment, strategy, place, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ) | environment)
    world, cluster = find_world(read_config("quickstart", [f"strategy={strategy}", "device=cpu"]))
    assert (world.rank, world.size, cluster is None) == (*place, place[1] == 1)
