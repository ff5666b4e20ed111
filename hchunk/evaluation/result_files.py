"""The two whole results: what `hchunk.evaluate` returns, and a run's results.json."""

from hchunk.data.corpus.corpus import CorpusSizes, MixedSource
from hchunk.data.corpus.overlap import Overlap
from hchunk.evaluation.results import ArmScore, Scaling, Verdicts
from hchunk.model.language_model import ModelSize
from hchunk.support.results import Result


class Evaluation(Verdicts):
    """What `hchunk eval --json` prints, and what a report's report.json holds."""

    split: str | None = None  # if the text is the runs' own
    overlap: dict[str, Overlap | None]  # with each model's training text; None where that cannot be read
    scaling: Scaling | None = None
    answer: str | None = None  # what `scaling` comes to, in a few sentences


class Spending(Result):
    """What training an arm took."""

    flops: int
    steps: int
    bytes_trained: int
    epochs: float
    seconds: float


class TrainedArm(ModelSize, Spending, ArmScore):
    setups: list[str] | None = None  # absent in format 1
    target_bytes_per_unit: float | None
    bpe_agreement: float | None
    sample: str  # some held-out text, with the arm's boundaries marked


class RunResults(Verdicts):
    """A run's results.json. `parse` takes that of every format."""

    arms: dict[str, TrainedArm]  # type: ignore[assignment]
    split: str
    corpus: CorpusSizes
    mixture: list[MixedSource] | None = None  # absent in format 1
    overlap: dict[str, Overlap] | None = None  # of each held-out split with the training text; absent in format 1
    versions: dict[str, str]
    hardware: dict[str, object]
