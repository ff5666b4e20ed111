"""`hchunk bench`, which takes either trained models or a config."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Device, Json, Plugins, Precision, config_and_overrides, reads_text
from hchunk.errors import HchunkError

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
    device: Device = "auto",
    precision: Precision = "float32",
    plugin: Plugins = None,
    **reading: Any,
) -> None:
    """Measure what trained models cost to serve, or time a config's training steps and kernels.

    The options for text, --device and --precision are for trained models. A config has keys for them.
    """
    # A sweep's folders have "=" in their names.
    names = [name for name in arguments or () if "=" not in name or Path(name).is_dir()]
    figures: dict[str, Any]
    with terminal.session(plugin):
        if names and not is_config(names[0]):
            if names != arguments:
                raise HchunkError(
                    "A trained model takes no KEY=VALUE. Its options are --data, --device and --precision."
                )
            figures = hchunk.serving_costs(names, data or (), device=device, precision=precision, **reading)
        elif data or (device, precision) != ("auto", "float32") or any(value is not None for value in reading.values()):
            raise HchunkError(
                "--data, its options, --device and --precision are for trained models. "
                "With a config, set its keys, such as data.train=corpus/ device=cpu."
            )
        else:
            figures = hchunk.benchmark(*config_and_overrides(arguments))
    terminal.show_result(figures, as_json=as_json)


def is_config(name: str) -> bool:
    """Return True unless the argument is a folder, or reads like the name of one or of a model on the Hub."""
    from hchunk.config.resolve import presets  # It imports pydantic, which `hchunk --help` must not wait for.

    path = Path(name)
    if name in presets() or path.is_file():
        return True
    if path.is_dir():
        return False
    return path.suffix in (".yaml", ".yml") or ("/" not in name and ":" not in name)
