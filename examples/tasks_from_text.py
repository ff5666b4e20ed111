"""Makes three tasks for `hchunk harness` from the .txt files in a folder. A small model can beat chance on them.

    python examples/tasks_from_text.py test/ tasks/

Each item gives a sentence's first seven words. In `word`, the model chooses the next word among four. In `order`, it
chooses the order of the next three. In `exact`, it must give the next word exactly.
"""

import json
import random
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import yaml

ITEMS = 400


def write_tasks(texts: Iterable[str], folder: Path) -> list[str]:
    """Write each task's items and its YAML file into the folder, and return the tasks' names."""
    draw = random.Random(0)
    sentences = [sentence.split() for text in texts for sentence in re.split(r"(?<=[.!?])\s+", text)]
    long_enough = [own for own in sentences if len(own) >= 10]
    words = draw.sample(long_enough, min(ITEMS, len(long_enough)))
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


if __name__ == "__main__":
    source, out = (Path(argument).resolve() for argument in sys.argv[1:])
    out.mkdir()
    print(*write_tasks((file.read_text(encoding="utf-8") for file in sorted(source.glob("*.txt"))), out), sep=",")
