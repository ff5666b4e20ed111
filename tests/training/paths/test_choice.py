"""Which path a run takes, how it steps down, and what it remembers."""

import json
import os
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import hchunk
from hchunk import HchunkError
from hchunk.config.resolve import Draft
from hchunk.kernels import backend
from hchunk.kernels.cpu import library
from hchunk.runs.folder import RunFolder
from hchunk.runs.planning import make_plan
from hchunk.runs.train import settle_setup
from hchunk.support import workers
from hchunk.support.files import write_json
from hchunk.sweeps.points import choices, plan_points
from hchunk.training.paths import choice, setup
from hchunk.training.paths.choice import choose_setup
from hchunk.training.paths.probe import Finding
from hchunk.training.paths.setup import PATHS, RunLength, Setup
from hchunk.training.world import World
from tests.helpers import REFERENCE, STORED, plan_of

pytestmark = pytest.mark.usefixtures("no_plots")

CPU, GPU = World(torch.device("cpu")), World(torch.device("cuda", 0))
WRONG = Finding("the loss is 9.00% off the reference's", {"loss": 0.09})


@pytest.fixture
def plan(config):
    return partial(plan_of, config)


@pytest.fixture
def probes(monkeypatch, tmp_path):
    """In place of the checks, on a machine that nothing is remembered of. A path passes by default.

    The CPU's kernels cannot be built, for the reason `lacking`, until a test sets that to None.
    """
    state = SimpleNamespace(findings={}, tried=[], version="1", lacking="a header is missing")

    def run(worker, probe, show):
        state.tried.append(probe.setup.path)
        return state.findings.get(probe.setup.path, Finding(None, {"loss": 0, "gradient": 0}))

    monkeypatch.setattr(workers.Worker, "run", run)
    monkeypatch.setattr(choice, "_check_here", lambda probe: run(None, probe, None))
    monkeypatch.setattr(library, "why_not", lambda: state.lacking)
    monkeypatch.setattr(choice, "first_gpu", lambda: (str(tmp_path), f"{tmp_path} {state.version}"))
    monkeypatch.setattr(setup, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(setup, "cpp_compiler", lambda: "sh")
    return state


@pytest.fixture
def gpu(monkeypatch):
    card = SimpleNamespace(major=9, minor=0, name="A card", total_memory=16e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: card)
    monkeypatch.setattr(backend, "triton", SimpleNamespace(__version__="3"))
    return card


def chosen(plan, world=CPU, begun=None):
    found = choose_setup(list(plan.arms.values()), world, begun)
    return found.path, found.precision


def test_a_cpu_takes_its_kernels_at_any_budget_if_they_cover_every_arm(plan, probes, caplog):
    caplog.set_level("INFO", "hchunk")
    probes.lacking, mamba = None, "arms.hnet.layout=[m1, [T1], m1]"
    for keys in [], ["flops=1e13"], ["compile=false"]:
        assert chosen(plan(*keys)) == ("kernels", "float32")
    assert probes.tried == ["kernels", "kernels"]
    assert chosen(plan("compile=true")) == chosen(plan(mamba, "flops=1e13")) == ("compiled", "bfloat16")
    assert chosen(plan(mamba)) == ("reference", "float32")
    assert "since hnet has Mamba, for which the CPU has no kernel" in caplog.text
    assert chosen(plan("precision=bfloat16")) == ("reference", "bfloat16")
    assert chosen(plan(), World(CPU.device, sharded=True))[0] == chosen(plan(), CPU, REFERENCE)[0] == "reference"
    probes.version, probes.findings = "2", {"kernels": WRONG}
    assert chosen(plan())[0] == "reference"
    assert "Stepping down from the kernels path, which failed its check" in caplog.text


@pytest.mark.parametrize(("epsilon", "path"), [(1e-6, "kernels"), (1.0, "reference"), (float("nan"), "reference")])
def test_a_run_steps_down_from_cpu_kernels_that_are_wrong(epsilon, path, plan, trusted_kernels, monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "_check_here", trusted_kernels)
    monkeypatch.setattr(choice, "_source_hash", lambda: str(tmp_path))
    monkeypatch.setattr("hchunk.model.fused.QK_EPSILON", epsilon)
    assert chosen(plan())[0] == path


def test_without_its_kernels_a_cpu_compiles_only_for_a_run_that_repays_it(plan, probes, monkeypatch):
    assert (chosen(plan("flops=9e12")), probes.tried) == (("reference", "float32"), [])
    assert chosen(plan("flops=1e13", "compile=false")) == ("reference", "float32")
    assert chosen(plan("flops=1e13")) == chosen(plan("compile=true")) == ("compiled", "bfloat16")
    assert chosen(plan("flops=1e13", "precision=float32")) == ("compiled", "float32")
    monkeypatch.setattr(setup, "has_bfloat16", lambda device: False)
    assert chosen(plan("flops=1e13")) == ("compiled", "float32")


@pytest.mark.parametrize(
    ("failing", "path"),
    [([], "graphs"), (["graphs"], "compiled"), (PATHS[:2], "kernels"), (PATHS[:3], "reference")],
)
def test_a_gpu_steps_down_until_a_path_passes_and_says_so(failing, path, plan, probes, gpu, caplog):
    caplog.set_level("INFO", "hchunk")
    probes.findings = dict.fromkeys(failing, WRONG)
    assert chosen(plan("flops=2e11"), GPU) == (path, "bfloat16")
    said = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [message.split()[4] for message in said] == list(failing)
    assert all("with bpe, the loss is 9.00% off" in message for message in said)
    assert f"Training on A card (cuda) in bfloat16. Path: {path}" in caplog.text


def test_what_a_gpu_lacks_is_a_step_down(plan, probes, gpu, caplog):
    long = plan("flops=2e11")
    assert chosen(plan(), GPU)[0] == "kernels"
    assert chosen(long, World(GPU.device, sharded=True))[0] == "compiled"
    assert chosen(plan("flops=2e11", "precision=float32"), GPU)[0] == "compiled"
    assert not caplog.text
    gpu.major = 7
    assert chosen(long, GPU)[0] == "reference"
    gpu.major, backend.triton = 9, None
    assert chosen(long, GPU)[0] == "reference"
    assert "Triton is not installed" in caplog.text


def test_a_path_that_was_asked_for_fails_loudly(plan, probes, gpu, monkeypatch):
    probes.findings = dict.fromkeys(PATHS, WRONG)
    with pytest.raises(
        HchunkError, match=r"The compiled path does not work here: with bpe, the loss .* compile is true"
    ):
        chosen(plan("compile=true"), GPU)
    monkeypatch.setenv("HCHUNK_KERNELS", "triton")
    with pytest.raises(HchunkError, match=r"The kernels path does not work here.* HCHUNK_KERNELS is triton"):
        chosen(plan(), GPU)


def test_a_run_that_stepped_down_from_the_kernels_scores_without_them(gpu):
    before = dict(os.environ)
    with Setup(device_type="cuda", path="reference", precision="bfloat16").applied():
        assert not backend.uses_triton(GPU.device)
    assert backend.uses_triton(GPU.device)
    assert os.environ == before


def test_an_answer_is_remembered_for_the_versions_and_the_shapes(plan, probes):
    def tries(*keys):
        probes.tried.clear()
        chosen(plan("flops=1e13", "arms.bpe.ngram_rows=320", *keys))
        return len(probes.tried)

    assert [tries(), tries("seed=1"), tries("arms.hnet.ngram_rows=9")] == [2, 0, 1]
    probes.version, probes.findings = "2", {"compiled": WRONG}
    assert [tries(), tries()] == [1, 0]
    probes.version, probes.findings = "3", {"compiled": Finding("out of memory", {}, lasting=False)}
    assert [tries(), tries()] == [1, 1]


def test_check_tries_every_path_afresh_and_train_then_follows_it(config, plan, probes, cli):
    def check(*more):
        return cli("check", str(config), "flops=1e13", *more)

    probes.findings = {"compiled": WRONG}
    found = json.loads(check("--json").stdout)
    states = {path["name"]: path["state"] for path in found["paths"]}
    assert states == {"graphs": "unavailable", "compiled": "failed", "kernels": "unavailable", "reference": "ok"}
    assert (found["device"], found["chosen"], found["versions"]["torch"]) == ("cpu", "reference", torch.__version__)
    refused = check("compile=true")
    assert (refused.exit_code, "compiled: with bpe, the loss is" in refused.stdout) == (1, True)
    probes.findings = {}
    assert chosen(plan("flops=1e13"))[0] == "reference"
    assert "train takes the compiled path" in check().stdout
    assert chosen(plan("flops=1e13"))[0] == "compiled"


def test_a_check_that_crashes_takes_only_its_own_process(plan, monkeypatch, tmp_path):
    run = workers.Worker.run
    monkeypatch.setattr(workers.Worker, "run", lambda worker, probe, show: run(worker, Crash(), show))
    monkeypatch.setattr(setup, "cpp_compiler", lambda: "sh")
    monkeypatch.setattr(choice, "_source_hash", lambda: str(tmp_path))
    checked = choice.try_path(list(plan().arms.values()), CPU, REFERENCE.model_copy(update={"path": "compiled"}))
    assert (checked.state, checked.reason) == ("failed", f"with bpe, its process ended with status {-signal.SIGSEGV}")


class Crash:
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGSEGV,)


@pytest.fixture
def repaid(monkeypatch):
    """Any run is long enough to compile."""
    monkeypatch.setattr(setup, "REPAYS_ON_CPU", RunLength(0, 0))


def test_with_no_cpp_compiler_a_run_steps_down_to_float32_and_records_that(
    config, repaid, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(setup, "cpp_compiler", lambda: "no-such-compiler")
    monkeypatch.setattr(library, "why_not", lambda: "there is no C++ compiler")
    hardware = hchunk.train(config, ["flops=2e8"], out=tmp_path / "run")["hardware"]
    assert (hardware["path"], hardware["precision"]) == ("reference", "float32")
    assert "there is no C++ compiler (no-such-compiler" in caplog.text
    with pytest.raises(HchunkError, match=r"no C\+\+ compiler"):
        hchunk.train(config, ["flops=2e8", "compile=true"], out=tmp_path / "other")


def test_a_run_keeps_the_setup_that_it_began_with_on_its_kind_of_device(plan, probes, gpu, monkeypatch):
    tuned = Setup(device_type="cpu", path="compiled", precision="bfloat16")
    assert chosen(plan("flops=1e13"), CPU, REFERENCE) == ("reference", "float32")
    assert chosen(plan("compile=true"), CPU, REFERENCE) == ("compiled", "float32")
    assert chosen(plan(), CPU, tuned) == ("compiled", "bfloat16")
    assert chosen(plan("compile=false"), CPU, tuned) == ("reference", "bfloat16")
    assert chosen(plan("flops=2e11"), GPU, REFERENCE) == ("graphs", "bfloat16")
    monkeypatch.setattr(setup, "has_bfloat16", lambda device: False)
    assert chosen(plan(), CPU, tuned) == ("compiled", "float32")


def test_a_run_of_an_earlier_release_resumes_and_gains_arms_under_its_own_rules(repaid, probes, tmp_path):
    run = shutil.copytree(STORED / "format-3-unfinished", tmp_path / "run")
    for name in ("config.yaml", "unfinished.json"):
        (run / name).write_text((run / name).read_text().replace("/data/", f"{tmp_path}/"))
    shutil.move(run / "corpus.jsonl", tmp_path)
    for keys in ["arms.entropy=null"], ["arms.more={layout: [C1], width: 8, ngrams: []}"]:
        results = hchunk.train(run / "config.yaml", keys, out=run)
        assert (RunFolder(run).setup(), probes.tried) == (REFERENCE, [])
        assert len({used.split(", ")[1] for arm in results["arms"].values() for used in arm["setups"]}) == 1
    assert RunFolder(STORED / "format-1").setup() == REFERENCE


def test_one_resume_on_another_path_leaves_the_first_on_record(run, plan, probes, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    write_json(out / "unfinished.json", {"hardware": REFERENCE.model_dump()})
    assert settle_setup(plan("compile=true"), RunFolder(out), CPU).path == "compiled"
    assert RunFolder(out).setup() == settle_setup(plan("flops=1e13"), RunFolder(out), CPU) == REFERENCE


def test_a_sweeps_new_seeds_share_the_setup_of_its_work_at_their_budget(run, tmp_path):
    shutil.copytree(run, tmp_path / "sweep/first")
    grid = choices(["seed=1", "flops=1e10,1e13"], None)
    points, _ = plan_points(Draft.read(run / "config.yaml"), grid, tmp_path / "sweep", here=True)
    assert [point.begun for point in points] == [RunFolder(run).setup(), None]


def test_a_sweeps_points_at_one_budget_share_a_path_though_only_some_have_kernels(config, probes, tmp_path):
    def paths(kinds):
        grid = choices([f"arms.hnet.chunker.kind={kinds}", "flops=1e10,1e13"], None)
        points, _ = plan_points(Draft.read(config), grid, tmp_path / "sweep", here=True)
        return [chosen(make_plan(point.config), CPU, point.begun)[0] for point in points]

    probes.lacking = None
    assert paths("learned,stride") == ["kernels"] * 4
    assert paths("learned,entropy") == ["reference", "compiled"] * 2
