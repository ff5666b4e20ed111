"""Measures how an accuracy varies over seeds, and how often two seeds of one arm would get a winner.

    python benchmarks/task_seeds.py held-out.jsonl runs/seed0 runs/seed1 ...

The three tasks are made from the text's sentences: choose the next word, choose the order of three words, and give
the next word exactly.
"""

import json
import random
import re
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import yaml

from hchunk import harness
from hchunk.config import Reading
from hchunk.data.corpus.documents import read_documents
from hchunk.evaluation.task_verdicts import judge_tasks

ITEMS = 400


def write_tasks(text: str, folder: Path) -> list[str]:
    draw = random.Random(0)
    sentences = (re.split(r"(?<=[.!?])\s+", one.text.decode()) for one in read_documents([text], Reading()))
    words = draw.sample([one.split() for own in sentences for one in own if len(one.split()) >= 10], ITEMS)
    tasks = {
        "word": [[own[7], *(draw.choice(words)[7] for _ in range(3))] for own in words],
        "order": [[" ".join(own[7:10]), " ".join([own[8], own[7], own[9]])] for own in words],
        "exact": [[f" {own[7]}"] for own in words],
    }
    for name, answers in tasks.items():
        with (file := folder / f"{name}.jsonl").open("w") as out:
            for own, choices in zip(words, answers, strict=True):
                item = {"text": " ".join(own[:7]), "choices": draw.sample(choices, len(choices)), "gold": choices[0]}
                print(json.dumps(item), file=out)
        kind = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
        task = {"task": name, "dataset_path": "json", "test_split": "test", "metric_list": [{"metric": "acc"}]}
        task |= {"dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(folder / "cache")}}
        task |= {"doc_to_text": "text", "doc_to_target": "gold"}
        task |= {"output_type": "loglikelihood"} if name == "exact" else kind
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return list(tasks)


def main(text: str, *runs: str) -> None:
    with TemporaryDirectory() as folder, patch.object(harness, "judge_tasks", wraps=judge_tasks) as judge:
        print(harness.compare(runs, write_tasks(text, Path(folder)), include_path=folder))
    metrics, _, pools, _ = judge.call_args.args
    for name, pool in pools.items():
        for metric in metrics:
            values = np.array([metric.items.values[model] for model in pool.members])
            total = values.mean(1).var(ddof=1)
            # Single items also flip from seed to seed. The interval over items covers that part already.
            flips = (values - values.mean(1, keepdims=True)).var(0, ddof=1).mean() / (metric.count - 1)
            print(f"{name}, {metric.task}: deviation {total**0.5:.4f}, beyond flips {max(0, total - flips) ** 0.5:.4f}")
        winners = []
        for pair in combinations(pool.members, 2):
            arms, alone = {one: [one] for one in pair}, {one: replace(pool, models={0: one}) for one in pair}
            winners += [judge_tasks(tasks, arms, alone, []).winner for tasks in (metrics, *([one] for one in metrics))]
        print(f"{name}, {pool.steps} steps: {sum(map(bool, winners))} winners in {len(winners)} comparisons")


if __name__ == "__main__":
    main(*sys.argv[1:])
