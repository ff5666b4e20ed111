"""A model folder's README.md, in the form that the Hugging Face Hub shows.

A card is meant for publishing, so it holds no text of the corpus. It also leaves out the names of groups and the
warnings, which can quote that text. A source's path is cut to the fewest last parts that tell it from the others.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from hchunk.data.sources import hub
from hchunk.evaluation.result_files import RunResults
from hchunk.model.plugins.parts import named_parts, plugins_of
from hchunk.model.storage.folder import ModelConfig, ModelFolder
from hchunk.report.table import Table, markdown_text
from hchunk.report.verdict import ARM_FIELDS, pair_sentences
from hchunk.support.files import write_text
from hchunk.support.hashing import hash_of
from hchunk.support.local_paths import Parts, shortest_ends
from hchunk.support.text import printable, size

log = logging.getLogger("hchunk")

MAX_SOURCES = 10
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
            write_text(path, _signed(model_card(name, ModelFolder(path.parent).config(), results)))


def _signed(card: str) -> str:
    """End a card with its own hash, by which `_is_unedited` can tell whether anyone has changed it."""
    return f"{card}<!-- hchunk keeps this card up to date until you edit it. {hash_of(card)[:16]} -->\n"


def _is_unedited(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _signed(text.rpartition("<!-- hchunk")[0])


def model_card(name: str, config: ModelConfig, results: RunResults) -> str:
    """Return the card of the arm `name`, which the run of `results` trained."""
    assert config.origin, "a model that a run trained has an origin"
    origin, split, arm = config.origin, results.split, results.arms[name]
    training, held_out = ([_path_parts(source.path) for source in origin.data.sources(key)] for key in ("train", split))
    ends = shortest_ends(training + held_out)
    trained = _listed(ends[parts] for parts in training)
    scored = _listed(ends[parts] for parts in held_out) or f"text held out from {trained}"
    if config.arm.chunker:
        level = "character-level" if config.arm.characters else "byte-level"
        kind, tags = f"A {level} H-Net with a {config.arm.chunker.kind} chunker", ["h-net", level]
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
    release = results.versions["hchunk"] + (f" (commit {origin.commit})" if origin.commit else "")
    about = (
        f"{kind}, trained with hchunk {release} for {origin.flops:.3g} FLOPs, with seed "
        f"{origin.seed}, on {trained} ({size(results.corpus.train.bytes)}). "
        f"It reads windows of up to {config.context:,} bytes, and takes {arm.bits_per_byte:.4f} bits per byte."
    )
    method = (
        f"Every arm of its run had the same FLOP budget and the same windows, and was scored in float32 on the {split} "
        f"split: {scored}. The corpus's SHA-256 begins {results.corpus.hash:.16}."
    )
    parts = [
        f"---\n{yaml.safe_dump(front, sort_keys=False, width=10_000)}---",
        f"# {markdown_text(name)}",
        markdown_text(about),
        "## Use",
        *_about_plugins(config),
        _USE,
        "## Results",
        markdown_text(method),
        Table.side_by_side(results.arms, ARM_FIELDS).markdown(),
        *map(markdown_text, pair_sentences(results)),
    ]
    if results.warnings:
        parts.append(f"Warnings, which are in the run's report and its results.json: {len(results.warnings):,}.")
    return "\n\n".join(parts) + "\n\n"


def _about_plugins(config: ModelConfig) -> Iterator[str]:
    """Name the plug-ins that the model needs. Their files' names are left out, since those may be private."""
    hashes = config.origin.plugins if config.origin else {}
    roles = {part.name: part.role for part in named_parts(config.arm)}
    needed = [
        f"the {roles[name]} `{name}`" + (f" (hash `{hashes[name]}`)" if hashes.get(name) else "")
        for name in plugins_of(config.arm)
    ]
    if needed:
        yield (
            f"This model needs plug-in code, which is not in its folder: {', '.join(needed)}. "
            "Get that code from the model's author, and import it first, or give a command `--plugin FILE`."
        )


def _listed(paths: Iterable[Parts]) -> str:
    names = list(dict.fromkeys(map("/".join, paths)))
    more = f" and {len(names) - MAX_SOURCES:,} more" if len(names) > MAX_SOURCES else ""
    return printable(", ".join(names[:MAX_SOURCES]) + more)


def _path_parts(source: str) -> Parts:
    """Split a source's path into its parts, and drop any query or password. A name on the Hub is one part."""
    if (name := hub.parse(source)) and not name.is_local:
        return (source,)
    path = re.sub(r"^[\w+.-]+://(?:[^/]*@)?([^?#]*).*", r"\1", source, flags=re.DOTALL)
    return tuple(re.findall(r"[^/\\]+", path)) or ("a folder",)
