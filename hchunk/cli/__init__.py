"""The command line: it parses arguments, calls one function, and prints."""

import re
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from hchunk.cli import bench, cache, evaluate, harness, models, runs, tokenizers


class _Command(TyperCommand):
    """A command whose help says `--data DATA`, where typer would show a Python type such as `<list[str]>`."""

    def __init__(self, *arguments: Any, **keys: Any) -> None:
        super().__init__(*arguments, **keys)
        for parameter in self.params:
            if isinstance(parameter, TyperOption) and not (parameter.is_flag or parameter.metavar):
                parameter.metavar = str(parameter.name).upper()
            parameter.get_help_record = _without_type(parameter.get_help_record)  # type: ignore[method-assign]


def _without_type(describe: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context: (record := describe(context)) and (re.sub(r" <.*", "", record[0]), record[1])


app = typer.Typer(
    help="Train an H-Net against a BPE Transformer at matched FLOPs, and compare them in bits per byte.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (runs, bench, evaluate, models, harness, cache, tokenizers):  # in the order of --help
    for command in module.app.registered_commands:
        command.cls = _Command
    app.add_typer(module.app, name="tokenizer" if module is tokenizers else None)


def main(arguments: list[str] | None = None) -> None:
    app(arguments, prog_name="hchunk")
