"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

Config = Annotated[
    str, Argument(help="A YAML file, or a preset: quickstart, small, small-2stage, large, large-2stage.")
]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.train=corpus/ flops=1e15.")
]
Json = Annotated[bool, Option("--json", help="Print JSON in place of a table.")]
Field = Annotated[str, Option(help="The field of a JSON Lines record that holds its text.")]
DataFormat = Annotated[str, Option(help="How to read the files: auto (by suffix), text or jsonl.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str, Option(help="float32, or bfloat16, in which near-ties can flip boundaries.")]
