"""The commands that train a run, a sweep or a study, or plan, check, time and follow one."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hchunk
from hchunk.cli import terminal
from hchunk.cli.options import (
    Config,
    ConfigAndOverrides,
    ConfigOrRun,
    Json,
    Overrides,
    Overwrite,
    Plugins,
    config_and_overrides,
)

app = typer.Typer()

Jobs = Annotated[int | None, Option(help="Train at most this many arms at once. On a CPU, each gets one thread.")]
Cluster = Annotated[str | None, Option(help="Submit each job through submitit: slurm, or local to try it out.")]
Submit = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="A parameter of submitit's, such as slurm_partition=gpu; repeatable."),
]


@app.command()
def train(
    config: ConfigOrRun,
    out: Annotated[Path, Option(help="The run's folder. A run in it is resumed, or gains the new arms.")],
    overrides: Overrides = None,
    plugin: Plugins = None,
) -> None:
    """Train every arm to the same FLOPs, and compare them."""
    with terminal.session(plugin):
        results = hchunk.train(config, overrides or (), out=out)
    if not results:  # When several processes train together, only the first gets the results.
        return
    terminal.show_result(results)
    terminal.show([f"Curves, boundaries and details: {out / 'report.html'}"])


@app.command()
def plan(
    config: ConfigOrRun,
    overrides: Overrides = None,
    timed: Annotated[bool, Option(help="Time a few steps, for the expected time and memory on this machine.")] = True,
    on: Annotated[
        str | None,
        Option(
            metavar="CARDS", help="Estimate the time and memory on other GPUs, such as T4 or 8xH100, with no timing."
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the config to this YAML file, with every key filled in.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    plugin: Plugins = None,
) -> None:
    """Show a run's sizes, settings, text, time and memory, with no training."""
    with terminal.session(plugin):
        summary = hchunk.plan(config, overrides or (), timed=timed, on=on, out=out, overwrite=overwrite)
    terminal.show_result(summary, as_json=as_json)
    if out and not as_json:
        terminal.show([f"To train exactly this: hchunk train {shlex.quote(str(out))} --out RUN"])


@app.command()
def prepare(config: Config, overrides: Overrides = None, as_json: Json = False, plugin: Plugins = None) -> None:
    """Cache a run's windows, tokenizers, ids and n-grams, with no GPU.

    The cache is the folder HCHUNK_CACHE, else ~/.cache/hchunk. HCHUNK_WORKERS is the number of processes.
    """
    with terminal.session(plugin):
        summary = hchunk.prepare(config, overrides or ())
    terminal.show_result(summary, as_json=as_json)


@app.command()
def sweep(
    config: Config,
    out: Annotated[Path, Option(help="The sweep's folder. A sweep in it is resumed, or gains the new points.")],
    grid: Annotated[
        list[str] | None,
        Argument(metavar="KEY=A,B,C", help="Such as seed=0,1,2. A key with one value is a plain override."),
    ] = None,
    trials: Annotated[
        Path | None, Option(metavar="FILE", help="A YAML list of sets of overrides. Each is tried with the whole grid.")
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
    """Find out within --hours whether to drop the tokenizer: train each arm at its best size for several budgets."""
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
    if result.next_run and not as_json:
        terminal.show_result(result.next_run)
    if any(point.error is not None for point in result.points or ()):
        raise SystemExit(1)


@app.command()
def status(
    folder: Annotated[Path, Argument(help="The --out of a run, a sweep or a study.")], as_json: Json = False
) -> None:
    """Show how far a run, a sweep or a study has come, the time left, and the standings so far. It only reads."""
    with terminal.session():
        found = hchunk.status(folder)
    terminal.show_result(found, as_json=as_json)


@app.command()
def check(arguments: ConfigAndOverrides = None, as_json: Json = False, plugin: Plugins = None) -> None:
    """Check this machine's fast training paths against the reference path."""
    with terminal.session(plugin):
        found = hchunk.check(*config_and_overrides(arguments))
    terminal.show_result(found, as_json=as_json)
    if not found.chosen:
        raise SystemExit(1)
