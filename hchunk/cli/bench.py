"""`hchunk bench`, which takes either trained models or a config."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Json, Plugins, config_and_overrides, reads_text

app = typer.Typer()


@app.command()
@reads_text
def bench(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="RUN_OR_MODEL... | [CONFIG] KEY=VALUE",
            help="Trained runs or models, or a config. By default `small` on a GPU, and `quickstart` on a CPU.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(help="The text for trained models, as for `eval`; repeatable. By default, the held-out text."),
    ] = None,
    as_json: Json = False,
    device: Annotated[str | None, Option(help="For trained models: auto (the default), cpu, cuda or cuda:N.")] = None,
    precision: Annotated[str | None, Option(help="For trained models: float32 (the default) or bfloat16.")] = None,
    plugin: Plugins = None,
    **reading: Any,
) -> None:
    """Measure what trained models cost to serve, or time a config's training steps and kernels."""
    from hchunk.bench.benchmark import is_config  # It imports torch, which `hchunk --help` must not wait for.

    # A sweep's folders have "=" in their names.
    names = [name for name in arguments or () if "=" not in name or Path(name).is_dir()]
    subject: str | list[str] | None
    if names and not is_config(names[0]):
        subject, overrides = names, [name for name in arguments or () if name not in names]
    else:
        subject, overrides = config_and_overrides(arguments)
    with terminal.session(plugin):
        figures = hchunk.benchmark(subject, overrides, data=data or (), device=device, precision=precision, **reading)
    terminal.show_result(figures, as_json=as_json)
