"""`hchunk harness`: run lm-evaluation-harness's own command line, which cannot find our model type by itself."""

import importlib
import json
import sys
from typing import Annotated

import typer
from typer import Argument

from hchunk.cli import terminal
from hchunk.cli.options import Device, Plugins, Precision
from hchunk.errors import HchunkError

app = typer.Typer()

_MODEL_OPTIONS = ("--model", "-M", "--model_args", "-a")


@app.command(context_settings={"ignore_unknown_options": True})
def harness(
    model: Annotated[str, Argument(help="A model folder, or OWNER/NAME on the Hub.")],
    arguments: Annotated[
        list[str], Argument(metavar="OPTION", help="Those of `lm-eval run`, such as --tasks hellaswag --limit 100.")
    ],
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
) -> None:
    """Run tasks of lm-evaluation-harness on a model. It needs hchunk[harness]."""
    # These import torch.
    from hchunk.errors import require
    from hchunk.integrations.hub import model_folder
    from hchunk.model.storage.folder import read_buildable_config

    with terminal.session(plugin) as reporter:
        if taken := [argument for argument in arguments if argument.partition("=")[0] in _MODEL_OPTIONS]:
            raise HchunkError(f"{taken[0]}: hchunk sets that itself, from MODEL.")
        read_buildable_config(model_folder(model))  # The harness would read all its tasks before it found a mistake.
        importlib.import_module("hchunk.harness")  # It registers the model type.
        model_args = json.dumps({"pretrained": model, "precision": precision})
        ours = ["--model", "hchunk", "--model_args", model_args, "--device", device, "--batch_size", "32"]
        reporter.stop()  # The harness shows its own progress.
        original, sys.argv = sys.argv, ["lm-eval", "run", *ours, *arguments]
        try:
            require("lm_eval.__main__", "harness").cli_evaluate()
        except (ValueError, NotImplementedError) as error:  # An unknown task, or one that needs a chat template.
            raise HchunkError(f"lm-eval: {error}") from error
        finally:
            sys.argv = original
