"""Expands a sweep's grid and trials into points, checks every point, and assigns each its run folder."""

import json
import logging
import math
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, count, product
from pathlib import Path
from typing import Any

from hchunk.config import ArmConfig, Config
from hchunk.config.base import validate
from hchunk.config.resolve import Draft, resolve
from hchunk.config.trees import as_text, key_of, read_yaml
from hchunk.errors import HchunkError
from hchunk.evaluation.pools import written
from hchunk.model.devices import pick_device
from hchunk.model.fused import not_covered
from hchunk.model.plugins.parts import plugins_of
from hchunk.model.plugins.registry import Bundle
from hchunk.model.storage.folder import json_checksum
from hchunk.runs.folder import RunFolder
from hchunk.runs.identity import Identity, TextHashes, reading_changes
from hchunk.runs.plan import summarize
from hchunk.runs.planning import Plan, make_plan
from hchunk.support.files import PathLike
from hchunk.support.local_paths import shareable
from hchunk.support.progress import only_news
from hchunk.training.memory import check_fits
from hchunk.training.metrics import check_loggers
from hchunk.training.paths.setup import Setup, setup_for, unwanted
from hchunk.training.world import World

log = logging.getLogger("hchunk")

MAX_POINTS = 4096
LONGEST_NAME = 100

# Matches a quoted string or one character. As in YAML, a quote inside a word, as in `bob's.txt`, starts no string.
_TOKEN = re.compile(r"""(?:^|(?<=[\[{,:\s]))(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|.""", re.DOTALL)


@dataclass(frozen=True)
class Choice:
    """The overrides of one point of a grid, before they are applied to the config."""

    overrides: list[str]
    varied: list[str]  # the overrides that name the point: those of the swept keys, and `trial=N`

    def __str__(self) -> str:
        return " ".join(self.varied)


def choices(grid: Sequence[str], trials: PathLike | Iterable[Mapping[str, Any]] | None) -> list[Choice]:
    """Combine each trial with each combination of values. The last key varies fastest."""
    axes: dict[str, list[str]] = {}
    for entry in grid:
        key, equals, text = entry.partition("=")
        if not (key and equals):
            raise HchunkError(f'"{entry}": write a swept key as KEY=A,B,C with no spaces, such as seed=0,1,2.')
        if key in axes:
            raise HchunkError(f"{key}: is given twice. List all its values at once, as in {key}=A,B,C.")
        axes[key] = list(dict.fromkeys(_values(entry, text)))
    swept = [key for key, values in axes.items() if len(values) > 1]
    listed = _trials(trials, swept) if trials is not None else [Choice([], [])]
    if (count := len(listed) * math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise HchunkError(f"This sweep has {count:,} points, over the limit of {MAX_POINTS:,}.")
    found = []
    for trial, values in product(listed, product(*axes.values())):
        own = {key: f"{key}={value}" for key, value in zip(axes, values, strict=True)}
        found.append(Choice([*own.values(), *trial.overrides], [*trial.varied, *(own[key] for key in swept)]))
    return found


def _values(entry: str, text: str) -> list[str]:
    values = [value.strip() for value in _split(text)]
    if len(values) > 1 and not all(values):
        raise HchunkError(f'"{entry}": a value is empty. Leave no space after a comma, and write nothing as null.')
    return values if len(values) > 1 else [text]


def _split(text: str) -> Iterator[str]:
    """Split at each comma outside brackets and quotes."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and depth <= 0:
            yield text[start : token.start()]
            start = token.end()
    yield text[start:]


def _trials(given: PathLike | Iterable[Mapping[str, Any]], swept: list[str]) -> list[Choice]:
    if not isinstance(given, str | os.PathLike):
        name, tree = "trials", list(map(dict, given))
    elif Path(given).is_file():
        name, tree = str(given), read_yaml(Path(given))
    else:
        raise HchunkError(f"{given}: no such file of trials.")
    if not (tree and isinstance(tree, list) and all(isinstance(trial, dict) for trial in tree)):
        raise HchunkError(f"{name}: trials are a YAML list of mappings, such as - {{flops: 1e15, arms.bpe.width: 256}}")
    found = []
    for number, trial in enumerate(tree, 1):
        for key, other in product(trial, swept):
            if f"{other}.".startswith(f"{key}."):
                raise HchunkError(f"{name}: trial {number} sets {key}, which would undo the sweep over {other}.")
        overrides = [f"{key}={as_text(value, key)}" for key, value in trial.items()]
        found.append(Choice(overrides, [f"trial={number}"]))
    return found


# A point's resolved config, its text, its plan's rival and warnings, and the result of `_without_kernels`.
_Planned = tuple[Config, TextHashes, dict[str, ArmConfig], list[str], Setup | None]


@dataclass(frozen=True, eq=False)
class SweepPoint:
    """One run of a sweep, planned and with its folder."""

    choice: Choice
    config: Config  # resolved
    texts: TextHashes
    folder: Path
    begun: Setup | None  # the setup of earlier runs at this budget, which other seeds and settings must share
    plugins: Bundle
    rival: dict[str, ArmConfig]  # as in `Plan.rival`

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.folder)

    @property
    def identity(self) -> Identity:
        return Identity(self.config, self.texts.whole)


def plan_points(
    draft: Draft, choices: list[Choice], out: Path, *, here: bool, unread: Container[Path] = ()
) -> tuple[list[SweepPoint], list[str]]:
    """Return the points, and the warnings of their plans. Nothing is written to `out`.

    A point that `out` holds already keeps its folder, whatever grid it came from. If the points will train `here`,
    they are also checked against this machine's device. `unread` is as for `stored_runs`.
    """
    configs = []
    for choice in choices:  # All the quick checks come before any slow one.
        with naming_choice(choice):
            configs.append(_checked(resolve(draft, choice.overrides)))
    if len({checked.device for checked in configs}) > 1:
        raise HchunkError("device: cannot be swept. A sweep takes each free GPU, or the one that device names.")
    planned = list(_planned(choices, configs, out, World(pick_device(configs[0].device)) if here else None))
    identities = stored_runs(out, [texts for _, texts, *_ in planned], unread)
    # If one point cannot take a CPU's kernels, none at its budget does, so that their seconds can be compared.
    setups = {(config.flops, config.precision): setup for config, *_, setup in planned if setup} | {
        (known.config.flops, known.config.precision): setup
        for run, known in identities.items()
        if (setup := run.setup())
    }
    folders = {_hash(known.keys()): run.path for run, known in identities.items()}
    by_paths: dict[str, dict[RunFolder, Identity]] = {}
    for run, known in identities.items():
        by_paths.setdefault(_hash_by_paths(known), {})[run] = known
    taken = {run.path.name.lower() for run in identities}
    points: dict[str, SweepPoint] = {}
    warnings, warned_at = [], dict[str, list[Choice]]()
    varied = shareable([choice.varied for choice in choices])  # A folder's name reaches pages and tables.
    for choice, shown, (resolved, texts, rival, plan_warnings, _) in zip(choices, varied, planned, strict=True):
        key = _hash((wanted := Identity(resolved, texts.whole)).keys())
        if key in points:
            warnings.append(f"{choice} gives the same run as {points[key].choice}, so it is trained once.")
            continue
        if key not in folders:
            _require_new(wanted, choice, by_paths.get(_hash_by_paths(wanted), {}))
        folder = folders.get(key) or _new_folder(out, _name(shown, resolved), taken)
        begun = setups.get((resolved.flops, resolved.precision))
        plugins = Bundle.of(plugins_of(*resolved.arms.values()))
        points[key] = SweepPoint(choice, resolved, texts, folder, begun, plugins, rival)
        for warning in plan_warnings:
            warned_at.setdefault(warning, []).append(choice)
    for warning, (first, *others) in warned_at.items():
        where = f" (At {first}{f', and {len(others)} more' if others else ''}.)"
        warnings.append(warning + where * (len(others) + 1 < len(points)))
    return list(points.values()), warnings


def _hash_by_paths(run: Identity) -> str:
    """Hash a run by where its text lies, in place of what that text is."""
    return _hash([run.keys() | {"corpus": None}, run.config.data.paths])


def _require_new(wanted: Identity, choice: Choice, runs: dict[RunFolder, Identity]) -> None:
    """`runs` are this very point on other text. Raise `HchunkError` unless the point's overrides asked for that."""
    data, given = wanted.config.data, tuple(map(key_of, choice.overrides))
    for run, known in runs.items():
        if not (changes := reading_changes(known.config.data, data)):
            raise HchunkError(f"{run.path}: its corpus has changed. Restore it, or choose another --out.")
        if not any(change.startswith(given) for change in changes):
            raise HchunkError(
                f"{run.path}: read other text, since it differs in: {', '.join(changes)}. "
                "Give those keys as overrides, or choose another --out."
            )


def stored_runs(out: Path, corpora: list[TextHashes], unread: Container[Path] = ()) -> dict[RunFolder, Identity]:
    """Return the identity of each run in a sweep's folder, but for those in `unread`, which jobs may be writing to."""
    return {run: run.identity(corpora) for run in RunFolder.all_in(out) if run.path not in unread}


def follow_corpus(points: list[SweepPoint], runs: dict[RunFolder, Identity]) -> None:
    """If the corpus has moved, record its new paths in every stored run, since the ranking reads all their texts."""

    def text_of(run: Identity) -> str:
        return _hash([run.corpus, run.config.data.beyond_hash()])

    places = {text_of(point.identity): point.config.data.paths for point in points}
    moves: dict[str, str] = {}
    for known in runs.values():
        moves |= dict(zip(known.config.data.paths, places.get(text_of(known), ()), strict=False))
    for run, known in runs.items():
        if (new := [moves.get(path, path) for path in known.config.data.paths]) != known.config.data.paths:
            run.record_paths(known.moved_to(new))


def model_keys(run: Identity) -> dict[str, str]:
    """Return, for each arm, a hash of all that its model depends on. Points with the same hash share the model."""
    shared = run.keys()
    arms, training = shared.pop("arms"), shared.pop("training")
    return {name: _hash([name, shared, arm | {"training": training | arm["training"]}]) for name, arm in arms.items()}


def _checked(config: Config) -> Config:
    if config.strategy in ("ddp", "fsdp"):
        raise HchunkError(f"strategy: a sweep gives each run one device, so it cannot use {config.strategy}.")
    check_loggers(config.loggers)
    return config


def _planned(choices: list[Choice], configs: list[Config], out: Path, world: World | None) -> Iterator[_Planned]:
    known: dict[str, _Planned] = {}
    for done, (choice, config) in enumerate(zip(choices, configs, strict=True), 1):
        # No plan depends on the seed. A dump leaves `controls` out.
        if (key := repr((config.model_dump(exclude={"seed"}), config.controls))) not in known:
            with naming_choice(choice), only_news() if known else nullcontext():
                plan = make_plan(config, out)
                if world:
                    check_fits(plan.arms.values(), world)
            warnings, rival = summarize(plan).warnings, {} if plan.withheld else plan.rival
            known[key] = plan.config, TextHashes.of(plan.corpus), rival, warnings, _without_kernels(plan, world)
        log.info("%d of %d", done, len(choices), extra={"task": "checking the points", "done": done / len(choices)})
        seeded = validate(Config, known[key][0].model_dump() | {"seed": config.seed}, str(choice))
        yield seeded, *known[key][1:]


def _without_kernels(plan: Plan, world: World | None) -> Setup | None:
    """Return the setup that a point takes on a CPU if the kernels lack a part of its arms, or else None."""
    arms = list(plan.arms.values())
    if not world or world.device.type != "cpu" or not any(not_covered(arm.model.network) for arm in arms):
        return None
    return setup_for("reference" if unwanted("compiled", arms, world) else "compiled", plan.config, world.device)


@contextmanager
def naming_choice(choice: Choice) -> Iterator[None]:
    try:
        yield
    except HchunkError as error:
        raise HchunkError(f"{error} (At {choice}.)" if choice.varied else str(error)) from error


def _hash(tree: Any) -> str:
    return json_checksum(json.dumps(tree))


def _name(varied: list[str], config: Config) -> str:
    """Name a point's folder. The name always has the budget and the seed, which a later grid is likeliest to vary."""
    parts = [f"flops={written(config.flops)}"]
    for key, _, value in (override.partition("=") for override in varied):
        if key not in ("flops", "seed"):
            short = [part for part in key.split(".") if part not in ("arms", "training")] or [key]
            parts.append(f"{'.'.join(short)}={_plain(value)}")
    return f"{','.join(parts)[:LONGEST_NAME]},seed={config.seed}"


def _plain(value: str) -> str:
    """Make a value safe for a file's name. A negative number keeps its sign."""
    return value if re.fullmatch(r"-\d+", value) else re.sub(r"[^0-9A-Za-z_.+]+", "-", value).strip("-.")


def _new_folder(out: Path, name: str, taken: set[str]) -> Path:
    names = chain([name], (f"{name},{number}" for number in count(2)))
    free = next(name for name in names if name.lower() not in taken and not any((out / name).glob("[!.]*")))
    taken.add(free.lower())
    return out / free
