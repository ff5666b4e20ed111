"""Windows, simulated by a process in which the standard library lacks what it lacks there."""

import json
import os
import subprocess
import sys

import hchunk
from tests.helpers import prose, write_jsonl

WINDOWS = """
import json, mmap, os, signal, sys
import datasets, torch  # Libraries ask sys.platform, so they are imported before anything is hidden.
del signal.SIGHUP, signal.SIGKILL, signal.SIGUSR2, signal.pthread_sigmask, os.register_at_fork, os.fork
vars(os).pop("sched_getaffinity", None)
mmap.mmap = type("mmap", (mmap.mmap,), {"madvise": property()})
sys.modules.update(fcntl=None, resource=None)
import hchunk
"""
USING = """
from hchunk.support import workers
workers.PARALLEL_BYTES = 0
run, texts = sys.argv[1:]
model, tokenizer = hchunk.load(f"{run}/hnet", device="cpu"), hchunk.train_tokenizer(texts, ["vocab_size=270"])
scored = hchunk.evaluate(run, texts, device="cpu").arms["bpe"].bits_per_byte
hchunk.export_boundaries(model, texts, out="starts.jsonl")
new = model.generate("a", 5, temperature=0).hex()
print(json.dumps([scored, model.boundaries("some text"), new, tokenizer.encode("some text")]))
"""
TRAINING = """
for function, keys in [(hchunk.train, {}), (hchunk.sweep, {}), (hchunk.study, {"hours": 1})]:
    try:
        function("auto", {"data.train": texts, "device": "cpu", "flops": 1e9}, out=function.__name__, **keys)
    except hchunk.HchunkError as error:
        print(error)
"""


def on_windows(script, folder, *arguments):
    command = [sys.executable, "-c", WINDOWS + script, *arguments]
    environment = os.environ | {"HCHUNK_WORKERS": "2", "HCHUNK_CACHE": str(folder / "cache")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_on_windows_models_and_tokenizers_give_the_same_results_and_training_points_to_wsl(run, tmp_path):
    texts = write_jsonl(tmp_path / "texts.jsonl", [prose(seed, 60) for seed in range(5)])
    model = hchunk.load(run / "hnet", device="cpu")
    used, *errors = on_windows(USING + TRAINING, tmp_path, run, texts).splitlines()
    assert ["run it in WSL" in error for error in errors] == [True] * 3, errors
    assert json.loads(used) == [
        hchunk.evaluate(run, texts, device="cpu").arms["bpe"].bits_per_byte,
        model.boundaries("some text"),
        model.generate("a", 5, temperature=0).hex(),
        hchunk.train_tokenizer(texts, ["vocab_size=270"]).encode("some text"),
    ]
    assert len((tmp_path / "starts.jsonl").read_text().splitlines()) == 5
