"""Makes a corpus of Python from the packages that `make setup` installs, split by package.

    python benchmarks/python_corpus.py FOLDER

It writes train, validation and test as .jsonl.xz. A package's files are taken in the order of their paths' hashes,
up to a limit. A held-out package is one document, so that intervals resample packages.
"""

import json
import lzma
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from hchunk.support.hashing import hash_of

PACKAGES = {
    "train": "torch sympy pandas numpy matplotlib networkx mypy fontTools pygments huggingface_hub datasets pyarrow",
    "validation": "aiohttp click dateutil einops filelock hypothesis markdown_it packaging PIL yaml",
    "test": "_pytest anyio dill fsspec jinja2 lightning_fabric mpmath pydantic pyparsing rich",
}
BYTES_A_PACKAGE = {"train": 4_000_000, "validation": 60_000, "test": 60_000}


def sources(package: str, limit: int) -> Iterator[tuple[str, str]]:
    """A file over a quarter of the limit is left out, as it would stand for too much of its package."""
    root = Path(sysconfig.get_path("purelib"))
    names = [path.relative_to(root).as_posix() for path in (root / package).rglob("*.py")]
    if not names:
        sys.exit(f"{package} is not installed: run `make setup`.")
    room = limit
    for name in sorted(names, key=hash_of):
        if 0 < (size := (root / name).stat().st_size) <= min(room, limit // 4):
            room -= size
            yield name, (root / name).read_text(encoding="utf-8")


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split, packages in PACKAGES.items():
        with lzma.open(folder / f"{split}.jsonl.xz", "wt", preset=0) as file:
            for package in packages.split():
                files = dict(sources(package, BYTES_A_PACKAGE[split]))
                documents = files if split == "train" else {package: "".join(files.values())}
                file.writelines(json.dumps({"id": name, "text": text}) + "\n" for name, text in documents.items())


if __name__ == "__main__":
    write(Path(sys.argv[1]))
