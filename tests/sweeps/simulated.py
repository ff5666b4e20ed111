"""A machine of H100s that exists only as a clock, on which a real study plans, searches and hands out its jobs.

Stand-ins replace what would read text, compute or write a run. Their times are a model's and no measurement. They are
stated here from the hardware up, and share no formula or constant with the study's own estimate.
"""

import functools
import math
import random
import sys
from collections import Counter
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

import hchunk
from hchunk.config.resolve import Draft, resolve
from hchunk.runs.speed import Speed
from hchunk.sweeps.jobs import work
from hchunk.sweeps.points import SweepPoint
from hchunk.sweeps.study import study  # noqa: F401 (This imports the modules that are patched.)
from hchunk.training.paths.setup import Setup, unwanted
from hchunk.training.world import World

AUTO = Draft.read("auto")
HELD_OUT_BYTES = 2e6


@dataclass(frozen=True)
class Arm:
    """What an `ArmPlan` would know, from closed forms."""

    name: str
    run: object
    corpus: object
    curve = (bytes(65536),)

    @functools.cached_property
    def own(self):
        return self.run.arms[self.name]

    @functools.cached_property
    def weights(self):
        blocks = sum(int(count) for count in self.own.layout.stacks[self.own.layout.stages][1:].split("T"))
        return (10 * blocks + 14) * self.own.width[-1] ** 2

    @property
    def model(self):
        return SimpleNamespace(arm=self.own, sizes=lambda: SimpleNamespace(parameters=self.weights))

    flops_per_byte = property(lambda self: 1.7 * self.weights)
    settings = property(lambda self: self.run.training_of(self.own))
    batch_bytes = property(lambda self: self.run.training.batch_size * self.run.context)
    bytes_expected = property(lambda self: self.run.flops / self.flops_per_byte)
    selection_bytes = property(lambda self: 12e6)

    @property
    def length(self):
        return self.bytes_expected / self.batch_bytes, self.bytes_expected / self.corpus.train.total_bytes

    @property
    def shape(self):
        return self.name, self.own.width[-1], self.own.chunker and self.own.chunker.bytes_per_chunk

    @property
    def tokenizer(self):
        return self.own.tokenizer and (self.own.tokenizer.kind, self.own.tokenizer.vocab_size)

    def flops_per_second(self, compiled=True):
        """A step pays for its launches, its products at 500 TFLOP/s, and moving bytes, which narrow models do more.

        The constants give about the speeds that `hchunk bench` measured on an H100.
        """
        launches, narrowness = (850, 430) if self.own.tokenizer else (1400, 740)
        flops = self.flops_per_byte * self.batch_bytes
        working = flops / 500e12 * (1 + narrowness / self.own.width[-1])
        return flops / (working + 4e-6 * launches if compiled else max(1.8 * working, 50e-6 * launches))

    def scoring_seconds(self, size):
        """Scoring is one eager pass in float32, and the host tokenizes."""
        return size * (self.flops_per_byte / 3 / 30e12 + 6e-7 * bool(self.own.tokenizer))


@dataclass(eq=False)
class Model:
    exists: bool = False

    def config(self):
        return SimpleNamespace(accepted={})


@dataclass(eq=False)
class Run:
    identity: object
    arms: dict
    is_finished: bool = False

    def model(self, arm):
        return self.arms[arm]

    def needs_rebuilding(self):
        return False


class PowerCut(Exception):
    """The machine has reached its `lifetime`."""


@dataclass(eq=False)
class Machine:
    """`best` has each arm's best `size`. `seed` draws the noise in the times, and changes no score.

    Jobs take `slowdown` times as long as the plan's timings suggest. The clock moves by at most `tick` seconds at once.
    """

    cards: int
    cores: int
    seed: int = 0
    best: dict = field(default_factory=lambda: {"tokens": 0, "hnet": -1})
    corpus_bytes: float = 2e11
    lifetime: float = math.inf
    slowdown: float = 1
    tick: float = math.inf
    failing: object = lambda job: False

    def __post_init__(self):
        self.now, self.stepping, self.compiles = 0.0, 0.0, 0
        self.runs, self.trained, self.ended, self.shapes = {}, Counter(), [], set()
        self._steps = {}  # for each arm's folder: when its steps begin, how long they take, and its budget
        self._ready = {}  # for each thing that is made once, when it will be there
        self._tokenized, self._tokenizing, self._pending, self._device = Counter(), [], [], 0

    def study(self, patch, out, *overrides, **arguments):
        """Run `hchunk.study` here. A finished study gets no report, but has its `points`."""
        gpu = lambda number: SimpleNamespace(uuid=f"u{number}", name="H100")  # noqa: E731
        patch.setattr(torch.cuda, "device_count", lambda: self.cards)
        patch.setattr(torch.cuda, "get_device_properties", gpu)
        patch.setattr("hchunk.training.paths.setup.fast_gpu", lambda device: True)
        patch.setattr("hchunk.support.workers.usable_cores", lambda: self.cores, raising=False)
        patch.delenv("HCHUNK_WORKERS", raising=False)
        patch.setenv("HCHUNK_CACHE", str(out.with_name("cache")))
        patch.setattr(SweepPoint, "run", property(lambda point: self.runs[point.folder]))
        stand_ins = {
            "pick_device": lambda name: torch.device("cuda", int(name.partition(":")[2] or 0)),
            "nvidia_smi": lambda *_: [],
            "conditions_of": lambda device: [],
            "corpus_causes": lambda *_: [],
            "follow_corpus": lambda *_: None,
            "checkpoints": lambda folder: [],
            "stored_runs": lambda out, corpora, unread=(): {
                run: run.identity for folder, run in self.runs.items() if folder not in unread
            },
            "ThreadPoolExecutor": lambda count: nullcontext(self),
            "Worker": type("Worker", (Worker,), {"machine": self}),
            "_with_report": self.report,
            "monotonic": lambda: self.now,
        }
        methods = ("make_plan", "plan_points", "choose_setup", "measure", "timed", "rank", "wait", "last_row")
        stand_ins |= {name: getattr(self, name) for name in methods}
        for module in [module for name, module in sys.modules.items() if name.startswith("hchunk.sweeps.")]:
            for name in stand_ins.keys() & vars(module).keys():
                patch.setattr(module, name, stand_ins[name])
        self._pending.clear()
        return hchunk.study(AUTO.tree, ["device=cuda", *overrides], out=out, **arguments)

    def _noise(self, *key, spread=0.05):
        return random.Random(repr((self.seed, key))).lognormvariate(0, spread)

    def _once(self, key, now, seconds):
        """Make something unless it is made or being made, and return when it is there."""
        return max(now, self._ready.setdefault(key, now + seconds))

    def _compile(self, arm, now):
        """Tracing is done by every process. The compiler's cache is keyed by shapes, batch and the device's index."""
        key = "code", arm.shape, arm.batch_bytes.bit_length(), self._device
        self.shapes.add(key[:-1])
        self.compiles += key not in self._ready
        return self._once(key, now, random.Random(repr((self.seed, key))).uniform(45, 105)) + 15

    def _check(self, arms, now):
        compiled = not unwanted("compiled", arms, World(torch.device("cuda")))
        for arm in arms:
            if (key := ("check", arm.shape, arm.batch_bytes, compiled)) not in self._ready:
                self._ready[key] = (self._compile(arm, now) if compiled else now) + 12
            now = max(now, self._ready[key])
        return now, Setup(device_type="cuda", path="graphs" if compiled else "kernels", precision="bfloat16")

    def _arms(self, config):
        split = lambda size: SimpleNamespace(total_bytes=size, hash="")  # noqa: E731
        entries = SimpleNamespace(get=lambda kind, inputs, build: SimpleNamespace(facts=build(None)))
        corpus = SimpleNamespace(hash="", sample=[bytes(range(256))], warnings=[], cache=entries)
        corpus.train, corpus.validation, corpus.test = map(split, (self.corpus_bytes, HELD_OUT_BYTES, HELD_OUT_BYTES))
        return corpus, {name: Arm(name, config, corpus) for name in config.arms}

    def make_plan(self, config, out):
        corpus, arms = self._arms(config)
        for arm in (arm for arm in arms.values() if arm.tokenizer):
            rate = {"bpe": 3e6, "unigram": 0.5e6}[arm.tokenizer[0]]
            self.now = self._once((arm.tokenizer, config.context), self.now, arm.own.tokenizer.max_bytes / rate)
        self.now += 0.5
        return SimpleNamespace(config=config, corpus=corpus, arms=arms, warnings=[])

    def plan_points(self, draft, choices, out, **_):
        points = []
        for choice in choices:
            config = self.make_plan(resolve(draft, choice.overrides), out).config
            folder = out / ",".join(choice.varied)
            points.append(point := SweepPoint(choice, config, SimpleNamespace(whole=""), folder, None, None, {}))
            if folder not in self.runs:
                self.runs[folder] = Run(point.identity, {arm: Model() for arm in config.arms})
            assert self.runs[folder].identity.config == config
        return points, []

    def choose_setup(self, arms, world):
        self.now, setup = self._check(arms, self.now)
        return setup

    def measure(self, arm, world, setup):
        before = self.now
        self.now = (self._compile(arm, self.now) if setup.compiled else self.now) + 4
        speed = arm.flops_per_second(setup.compiled) * self._noise(arm.shape, arm.run.flops, spread=0.03)
        return Speed(speed, 1 / arm.scoring_seconds(1), 0, self.now - before - 1, False)

    def timed(self, call, device):
        before, value = self.now, call()
        return self.now - before, value

    def rank(self, folders, device):
        """Each arm does best at its `best` size. Beyond that, the scores are luck."""

        def score(name):
            config, arm = self.runs[folders[name].parent].identity.config, folders[name].name
            wanted = width_at(config.flops, self.best[arm])
            return abs(config.arms[arm].width[-1] - wanted), luck(name)

        self.now += 0.3 * len(folders)
        best = {folders[name].name: name for name in sorted(folders, key=score, reverse=True)}
        return [SimpleNamespace(arm=arm, rank=1, models=[name]) for arm, name in best.items()]

    def report(self, result, points, *_):
        self.now += 20 + 6 * 3 * len(result.budgets)
        return result.replace(points=points)

    def job(self, job):
        """Work out when a job that starts now ends, and keep what it will have done by then."""
        arms, run = self._arms(job.point.config)[1], job.point.run
        noise, steps = self._noise(str(job)), 0
        now, setup = self._check(sorted(arms.values(), key=lambda arm: arm.name != job.arm), self.now + 9 * noise)
        if arm := arms.get(job.arm):
            now = self._once(("n-grams", arm.tokenizer), now, 20)
            now = (self._compile(arm, now) if setup.compiled else now) + 5
            steps = noise * arm.run.flops / arm.flops_per_second(setup.compiled)
            seconds = max(steps, self._tokenize(arm, now))
            self._steps[job.point.folder / job.arm] = self._late(now), self.slowdown * seconds, arm.run.flops
            now += seconds + arm.scoring_seconds(HELD_OUT_BYTES + 2e5)

        def finish():
            self.ended.append(str(job))
            if self.failing(job):
                return "it diverged"
            self.stepping += steps
            self.trained[str(job)] += bool(arm)
            for name in filter(None, (job.arm, *job.shared)):
                run.model(name).exists = True
            run.is_finished = all(model.exists for model in run.arms.values())
            return None

        self._pending.append((self._late(now + 3), finish, Future()))

    def _late(self, time):
        return time + (self.slowdown - 1) * (time - self.now)

    def last_row(self, folder):
        start, seconds, flops = self._steps.get(folder, (0, 0, 0))
        spent = min(self.now - start, seconds)
        return {"seconds": spent, "flops": flops * spent / seconds} if spent > 0 else None

    def _tokenize(self, arm, now):
        """A job tokenizes 2 MB a second on each of up to eight cores, and shares them with the others that do."""
        key, size = (arm.tokenizer, arm.run.seed), min(arm.bytes_expected, self.corpus_bytes)
        if not arm.tokenizer or size <= self._tokenized[key]:
            return 0
        cores = min(8, self.cores / (1 + sum(end > now for end in self._tokenizing)))
        seconds, self._tokenized[key] = (size - self._tokenized[key]) / 2e6 / cores, size
        self._tokenizing.append(now + seconds)
        return seconds

    def submit(self, function, *arguments):
        function(*arguments)
        return self._pending[-1][2]

    def wait(self, futures, *_):
        """Move the clock on to the next job's end, and end every job whose time has come."""
        self._pending.sort(key=lambda entry: entry[0])
        self.now = max([self.now, *(min(end, self.now + self.tick) for end, _, _ in self._pending[:1])])
        if self.now > self.lifetime:
            raise PowerCut
        while self._pending and self._pending[0][0] <= self.now:
            _, finish, future = self._pending.pop(0)
            future.set_result(finish())


@functools.cache
def width_at(flops, size):
    return resolve(AUTO, [f"flops={flops}", f"size={size}"]).arms["hnet"].width[-1]


def luck(name):
    return random.Random(name).random()


class Worker:
    def __init__(self, one_thread, graceful, gpu=None):
        self.process, self.gpu, self.status = self, gpu, None

    def run(self, job, advance, relay):
        if getattr(job, "func", None) is not work:
            self.machine.now += 9
            return job(advance)
        self.machine._device = int(job.args[1].partition(":")[2])
        assert not (self.gpu and self.machine._device), "a worker that sees one GPU has only cuda:0"
        return self.machine.job(job.args[0])

    def stop(self):
        self.status = 0

    def poll(self):
        return self.status

    close = wait = stop
