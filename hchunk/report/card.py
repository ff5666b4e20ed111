"""A model folder's README.md, in the form that the Hugging Face Hub shows.

A card is meant for publishing, so it holds no text of the corpus, no name of a group and no warning, which can quote
either. Of a source's path it has only the last part, or as many as tell it from the card's other paths.
"""

import hashlib
import logging
import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from hchunk.data.sources import hub
from hchunk.evaluation.result_files import RunResults
from hchunk.model.storage.folder import ModelConfig, read_model_config
from hchunk.report.tables import table, verdicts
from hchunk.support.files import write_text
from hchunk.support.local_paths import Parts, shortest_ends
from hchunk.support.text import printable, size

log = logging.getLogger("hchunk")

MAX_SOURCES = 10
# What Markdown takes for markup inside a line, and what would turn an address into a link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)
_USE = """\
```python
import hchunk

model = hchunk.load("OWNER/NAME")  # this model's name on the Hub, or its folder
print(model.score("You would find a way").bits_per_byte)
print(model.boundaries("You would find a way"))
print(model.generate("You would", max_bytes=100))
```"""


def write_cards(run: Path, results: RunResults) -> None:
    """Write each arm's card, unless the user has edited it."""
    for name in results.arms:
        path = run / name / "README.md"
        if path.exists() and not _is_unedited(path):
            log.warning("%s has been edited, so it was left as it is. Its results may be out of date.", path)
        else:
            write_text(path, _signed(model_card(name, read_model_config(path.parent), results)))


def _signed(card: str) -> str:
    digest = hashlib.sha256(card.encode()).hexdigest()[:16]
    return f"{card}<!-- hchunk keeps this card up to date until you edit it. {digest} -->\n"


def _is_unedited(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _signed(text.rpartition("<!-- hchunk")[0])


def model_card(name: str, config: ModelConfig, results: RunResults) -> str:
    assert config.origin, "a run trained it"
    origin, split, arm = config.origin, results.split, results.arms[name]
    training, held_out = ([_parts(source.path) for source in origin.data.sources(key)] for key in ("train", split))
    ends = shortest_ends(training + held_out)
    trained = _sources(ends[parts] for parts in training)
    scored = _sources(ends[parts] for parts in held_out) or f"text held out from {trained}"
    if config.arm.chunker:
        kind, tags = f"A byte-level H-Net with a {config.arm.chunker.kind} chunker", ["h-net", "byte-level"]
    else:
        kind, tags = ("A model over tokens", []) if config.arm.tokenizer else ("A model over bytes", ["byte-level"])
    result = {
        "task": {"type": "text-generation"},
        "dataset": {"name": scored, "type": "custom", "split": split},
        "metrics": [{"type": "bits_per_byte", "name": "bits per byte", "value": round(arm.bits_per_byte, 4)}],
    }
    front = {
        "library_name": "hchunk",
        "pipeline_tag": "text-generation",
        "tags": ["hchunk", *tags],
        "model-index": [{"name": name, "results": [result]}],
    }
    about = (
        f"{kind}, trained with hchunk {results.versions['hchunk']} for {origin.flops:.3g} FLOPs, with seed "
        f"{origin.seed}, on {trained} ({size(results.corpus.train.bytes)}). "
        f"It reads windows of up to {config.context:,} bytes, and takes {arm.bits_per_byte:.4f} bits a byte."
    )
    method = (
        f"Every arm of its run had the same FLOP budget and the same windows, and was scored in float32 on the {split} "
        f"split: {scored}. The corpus's SHA-256 begins {results.corpus.hash:.16}."
    )
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, width=10_000)}---",
        f"# {_text(name)}",
        _text(about),
        "## Use",
        _USE,
        "## Results",
        _text(method),
        _table(table(results.arms)),
        *map(_text, verdicts(results)),
        *_warnings(results.warnings),
    ]
    return "\n\n".join(parts) + "\n\n"


def _sources(paths: Iterable[Parts]) -> str:
    names = list(dict.fromkeys(map("/".join, paths)))
    more = f" and {len(names) - MAX_SOURCES:,} more" if len(names) > MAX_SOURCES else ""
    return printable(", ".join(names[:MAX_SOURCES]) + more)


def _parts(source: str) -> Parts:
    """The parts of a source's path, with no query or password. A name on the Hub is one part."""
    if (name := hub.parse(source)) and not name.is_local:
        return (source,)
    path = re.sub(r"^[\w+.-]+://(?:[^/]*@)?([^?#]*).*", r"\1", source, flags=re.DOTALL)
    return tuple(re.findall(r"[^/\\]+", path)) or ("a folder",)


def _warnings(warnings: list[str]) -> list[str]:
    return [f"Warnings, which are in the run's report and its results.json: {len(warnings):,}."] if warnings else []


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split()))


def _table(rows: list[list[str]]) -> str:
    header, *body = ([*map(_text, row)] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---", *["--:"] * (len(header) - 1)], *body))
