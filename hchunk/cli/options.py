"""Arguments that several commands take."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_CONFIG = "A YAML file, or a preset: auto, quickstart, small, small-2stage, large, large-2stage, vocabulary, finetune."
Config = Annotated[str, Argument(help=_CONFIG)]
ConfigOrRun = Annotated[
    str, Argument(help=f"{_CONFIG} Or a finished run's folder, to go on from it with a larger flops.")
]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Such as data.train=corpus/ flops=1e15.")]
ConfigAndOverrides = Annotated[
    list[str] | None,
    Argument(metavar="[CONFIG] KEY=VALUE", help="By default `small` on a GPU, and `quickstart` on a CPU."),
]
Model = Annotated[str, Argument(help="A model folder, such as runs/first/hnet, or OWNER/NAME on the Hub.")]
Plugins = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="A Python file that registers chunkers, blocks or losses; repeatable."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the output if it exists. An input or a model's file is never replaced.")
]
Quote = Annotated[bool, Option("--quote", help="Show the groups' names on the page, in place of numbers.")]
Shift = Annotated[
    int | None,
    Option(
        help="0 gives the router's own positions, and N moves them N bytes later. "
        "By default a chunk is the text that one step of the main network predicts, in whole characters."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N, or mps, which is untested.")]
Precision = Annotated[str, Option(help="float32, or bfloat16, in which near-ties can flip boundaries.")]


_FORMATS = "auto, text, lines, jsonl, json, csv, tsv, parquet, arrow, wet, fasta or fastq"
_READING = {
    "field": Annotated[str | None, Option(help="The field or column that holds a record's text.")],
    "data_format": Annotated[str | None, Option(help=f"The files' format: {_FORMATS}.")],
    "group": Annotated[str | None, Option(help='The field that groups documents, or "file" or "folder".')],
    "encoding": Annotated[str | None, Option(help="Convert the files from this encoding, such as utf-16, to UTF-8.")],
    "separator": Annotated[
        str | None, Option(metavar="LINE", help="The line between a text file's documents, such as '<|endoftext|>'.")
    ],
    "exclude": Annotated[list[str] | None, Option(metavar="GLOB", help="Files or folders to leave out; repeatable.")],
    "max_bytes": Annotated[int | None, Option(help="Read at most this much text from each source.")],
    "fasta_upper": Annotated[
        bool | None,
        Option("--fasta-upper/--no-fasta-upper", help="Put FASTA sequences in upper case, or keep their case."),
    ],
    "fasta_split_at_n": Annotated[
        int | None, Option(metavar="COUNT", help="Split FASTA sequences at runs of this many Ns or more.")
    ],
}


def reads_text(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each of the `ReadingOptions`, in place of its last parameter, `**reading`."""
    *own, _ = inspect.signature(command).parameters.values()
    by_name = inspect.Parameter.KEYWORD_ONLY
    flags = [inspect.Parameter(name, by_name, default=None, annotation=kind) for name, kind in _READING.items()]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return command


def config_and_overrides(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Split the arguments into the config, or None if there is none, and the overrides."""
    overrides = list(arguments or ())
    given = overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file())
    return overrides.pop(0) if given else None, overrides
