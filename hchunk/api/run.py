"""A whole run: plan it, train each arm, compare them, and write the results."""

import logging
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from hchunk.api.arguments import listed
from hchunk.api.run_folder import RESULTS, check_free, claimed
from hchunk.config import Config
from hchunk.config_file import read_config
from hchunk.data.corpus import read_corpus
from hchunk.data.documents import Document
from hchunk.data.windows import pieces
from hchunk.evaluation.boundaries import Segmented, agreement, segment
from hchunk.evaluation.comparison import compare
from hchunk.files import PathLike, versioned, write_json, write_text
from hchunk.models.devices import describe, pick_device, pick_precision
from hchunk.models.folder import is_model, load_model, read_model_config
from hchunk.report.pages import report_page
from hchunk.report.text import marked
from hchunk.training.loop import train_arm
from hchunk.training.metrics import read_metrics
from hchunk.training.planning import Plan, make_plan
from hchunk.version import __version__

log = logging.getLogger("hchunk")

EXCERPT_BYTES = 500


def plan(config: PathLike, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Size each arm of a preset or a YAML file, as `hchunk plan --json` does. Only tokenizers are trained."""
    return _plan(read_config(config, listed(overrides))).summary()


def train(config: PathLike, overrides: Iterable[str] = (), *, out: PathLike) -> dict[str, Any]:
    """Train every arm into the folder `out`, and return what its results.json holds.

    `config` is a preset's name or a YAML file, and each override is "KEY=VALUE". An unfinished run is resumed.
    Progress goes to the logger "hchunk".
    """
    settings, out = read_config(config, listed(overrides)), Path(out)
    device = pick_device(settings.device)
    check_free(out)
    planned = _plan(settings, out)
    for warning in planned.summary()["warnings"]:
        log.warning("%s", warning)
    folders = {name: out / name for name in planned.arms}
    with claimed(out, planned):
        for name, folder in folders.items():
            if not is_model(folder):
                train_arm(planned, name, folder)
        results, samples = _results(planned, folders, device)
        metrics = {name: read_metrics(folder) for name, folder in folders.items()}
        write_text(out / "report.html", report_page(out.resolve().name, results, metrics, samples))
        write_json(out / RESULTS, results)
    return versioned(results)


def _plan(config: Config, out: Path | None = None) -> Plan:
    log.info("Reading the corpus")
    return make_plan(config, read_corpus(config.data, config.context, out))


def _results(plan: Plan, folders: dict[str, Path], device: torch.device) -> tuple[dict[str, Any], dict[str, Segmented]]:
    """From the saved folders, so that the numbers are those of the models that the user gets."""
    config, corpus = plan.config, plan.corpus
    results = compare(folders, corpus.held_out, device, "float32")
    excerpt = Document("", pieces(max(plan.curve[:8], key=len), EXCERPT_BYTES)[0])
    samples = {}
    for name, folder in folders.items():
        reader, origin = load_model(folder, device), read_model_config(folder).origin
        (samples[name],) = segment(reader, [excerpt])
        results["arms"][name] |= {
            **origin.model_dump(include={"flops", "steps", "bytes_trained", "epochs", "seconds"}),
            **reader.sizes(),
            "target_bytes_per_unit": reader.arm.chunker and reader.arm.chunker.bytes_per_chunk,
            "bpe_agreement": agreement(reader, plan.curve) if reader.arm.chunker else None,
            "sample": marked(samples[name]),
        }
    libraries = {name: version(name) for name in ("torch", "tokenizers", "lightning-fabric", "numpy")}
    return results | {
        "warnings": plan.warnings + results["warnings"],
        "split": "test" if corpus.test else "validation",
        "corpus": {"hash": corpus.hash, **corpus.sizes()},
        "versions": {"hchunk": __version__, "python": platform.python_version(), **libraries},
        "hardware": describe(device) | {"precision": pick_precision(config.precision, device)},
    }, samples
