"""Peak memory and process time of `hchunk boundaries`, for many short documents and for one long one.

python benchmarks/export.py MODEL TEXT MEGABYTES ...
"""

import json
import os
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from hchunk.config import Reading
from hchunk.data.corpus.documents import read_documents

DOCUMENT = 2000
CASES = [
    ("many.jsonl", "out.jsonl"),
    ("many.jsonl", "out.parquet"),
    ("one.txt", "out.jsonl"),
    ("one.txt", "out.parquet"),
]


def write_inputs(folder: Path, source: str, size: int) -> None:
    text = next(read_documents([source], Reading())).text.decode(errors="replace")
    documents = cycle(text[at : at + DOCUMENT] for at in range(0, len(text), DOCUMENT))
    with (folder / "many.jsonl").open("w") as many, (folder / "one.txt").open("w", encoding="utf-8") as one:
        for document in islice(documents, size // DOCUMENT):
            print(json.dumps({"text": document}), file=many)
            one.write(document)


def main(model: str, source: str, *megabytes: str) -> None:
    for size in megabytes:
        with tempfile.TemporaryDirectory() as name:
            write_inputs(Path(name), source, int(float(size) * 1e6))
            for data, out in CASES:
                command = [
                    "-m",
                    "hchunk",
                    "boundaries",
                    model,
                    f"{name}/{data}",
                    "--out",
                    f"{name}/{out}",
                    "--overwrite",
                ]
                _, status, used = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *command], os.environ), 0)
                assert not status
                seconds = used.ru_utime + used.ru_stime
                print(f"{size} MB, {data} to {out}: {used.ru_maxrss / 1024:.0f} MiB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
