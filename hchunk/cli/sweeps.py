"""The commands that train many runs: a grid, or a whole study."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import Config, Json, Plugins, config_and_overrides

app = typer.Typer()

Jobs = Annotated[
    int | None, Option(help="The most runs at once. On a CPU, that many run side by side, with one thread each.")
]
Cluster = Annotated[str | None, Option(help="Submit each job through submitit: slurm, or local to try it out.")]
Submit = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="A parameter of submitit's, such as slurm_partition=gpu; repeatable."),
]


@app.command()
def sweep(
    config: Config,
    out: Annotated[Path, Option(help="The sweep's folder. A sweep in it is resumed, or gains the new points.")],
    grid: Annotated[
        list[str] | None,
        Argument(metavar="KEY=A,B,C", help="Such as seed=0,1,2. A key with one value is a plain override."),
    ] = None,
    trials: Annotated[
        Path | None, Option(metavar="FILE", help="A YAML list of mappings of keys, each tried with the whole grid.")
    ] = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    submit: Submit = None,
    as_json: Json = False,
    plugin: Plugins = None,
) -> None:
    """Train a run for each point of a grid, one on each free GPU, and rank them on the validation split."""
    with terminal.session(plugin):
        summary = hchunk.sweep(
            config, grid or (), out=out, trials=trials, jobs=jobs, cluster=cluster, submit=submit or ()
        )
    terminal.show_result(summary, as_json=as_json)
    if summary.report and not as_json:
        terminal.show(
            [
                f"Report: {out / 'report' / 'index.html'}. Every setting: {out / 'ranking.csv'}",
                f"To score the best settings on a test split: hchunk eval {shlex.quote(str(out))} --report DIR",
            ]
        )
    if any(point.error is not None for point in summary.points):
        raise SystemExit(1)


@app.command()
def study(
    hours: Annotated[float, Option(help="The time for the whole study. More hours extend a study in --out.")],
    out: Annotated[Path, Option(help="The study's folder. A study in it is resumed.")],
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[CONFIG] KEY=VALUE", help="Such as data.train=corpus/. The config is `auto` by default."),
    ] = None,
    plan: Annotated[bool, Option("--plan", help="Time the machine and show the runs, with no training.")] = False,
    jobs: Jobs = None,
    cluster: Cluster = None,
    submit: Submit = None,
    as_json: Json = False,
    plugin: Plugins = None,
) -> None:
    """Find out, within some hours, whether to drop the tokenizer: a ladder of budgets, each arm at its best size."""
    config, overrides = config_and_overrides(arguments)
    with terminal.session(plugin):
        result = hchunk.study(
            config or "auto",
            overrides,
            hours=hours,
            out=out,
            plan=plan,
            jobs=jobs,
            cluster=cluster,
            submit=submit or (),
        )
    terminal.show_result(result, as_json=as_json)
    if result.report and result.report.scaling and not as_json:
        terminal.show([f"Report: {out / 'report' / 'index.html'}. Every trial: {out / 'ranking.csv'}"])
    if any(point.error is not None for point in result.points or ()):
        raise SystemExit(1)
