"""`hchunk harness`, which compares a run's arms on tasks, or hands one model to lm-evaluation-harness."""

import argparse
import importlib
import json
import sys
from contextlib import redirect_stdout
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument

from hchunk.cli import terminal
from hchunk.cli.options import Device, Json, Plugins, Precision
from hchunk.errors import HchunkError, require

app = typer.Typer()

_MODEL_OPTIONS = ("--model", "-M", "--model_args", "-a")


@app.command(context_settings={"ignore_unknown_options": True})
def harness(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="RUN_OR_MODEL... OPTION...",
            help="Runs or models, and then options of `lm-eval run`, such as --tasks hellaswag --limit 100.",
        ),
    ],
    as_json: Json = False,
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
) -> None:
    """Compare a run's arms on tasks of lm-evaluation-harness, or score one model. It needs hchunk[harness].

    One model takes every option of `lm-eval run`. A run, or several models, take --tasks, --include_path, --limit,
    --num_fewshot and --confirm_run_unsafe_code.
    """
    # These modules import torch, which `hchunk --help` must not wait for.
    from hchunk.integrations.hub import hub_models
    from hchunk.model.storage.folder import ModelFolder

    names = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    options = arguments[len(names) :]
    with terminal.session(plugin) as progress:
        if not names:
            raise HchunkError("Name a run or a model before the harness's options.")
        if taken := [option for option in options if option.partition("=")[0] in _MODEL_OPTIONS]:
            raise HchunkError(f"{taken[0]}: hchunk sets that itself, from RUN_OR_MODEL.")
        folder = (hub_models(names[0]) or {}).get(names[0], Path(names[0]))
        if len(names) == 1 and ModelFolder(folder).exists and not as_json:
            ModelFolder(folder).buildable_config()  # The harness would read all its tasks before it found a mistake.
            progress.stop()  # The harness shows its own progress.
            _run_harness(names[0], options, device, precision)
            return
        keys = _comparison_options(options)
        with redirect_stdout(sys.stderr):  # Tasks may print.
            verdict = importlib.import_module("hchunk.harness").compare(
                names, **keys, device=device, precision=precision
            )
    terminal.show_result(verdict, as_json=as_json)


def _run_harness(model: str, options: list[str], device: str, precision: str) -> None:
    importlib.import_module("hchunk.harness")  # The harness cannot find our model type by itself.
    model_args = json.dumps({"pretrained": model, "precision": precision})
    ours = ["--model", "hchunk", "--model_args", model_args, "--device", device, "--batch_size", "32"]
    original, sys.argv = sys.argv, ["lm-eval", "run", *ours, *options]
    try:
        require("lm_eval.__main__", "harness").cli_evaluate()
    except (ValueError, NotImplementedError) as error:  # An unknown task, or one that needs a chat template.
        raise HchunkError(f"lm-eval: {error}") from error
    finally:
        sys.argv = original


def _comparison_options(options: list[str]) -> dict[str, Any]:
    """Parse those of the harness's options that a comparison takes, as the harness spells them."""
    parser = argparse.ArgumentParser("hchunk harness RUN", add_help=False)
    parser.add_argument("--tasks", "-t", nargs="+", required=True)
    parser.add_argument("--include_path")
    parser.add_argument("--limit", "-L", type=float)
    parser.add_argument("--num_fewshot", "-f", type=int)
    parser.add_argument("--confirm_run_unsafe_code", action="store_true")
    known, others = parser.parse_known_args(options)
    if others:
        raise HchunkError(f"{others[0]}: a comparison does not take this. One model takes every option of lm-eval.")
    return vars(known)
