"""What `hchunk.evaluate` returns, and a run's results.json. Unlike results.py, this file imports torch."""

from hchunk.data.corpus.corpus import CorpusSizes, MixedSource
from hchunk.data.corpus.overlap import Overlap
from hchunk.evaluation.results import ArmScore, Scaling, Verdicts
from hchunk.model.language_model import ModelSize
from hchunk.support.results import Result


class Evaluation(Verdicts):
    """What `hchunk eval --json` prints, and what a report's report.json holds."""

    split: str | None = None  # None for a text that the user gave
    overlap: dict[str, Overlap | None]  # with each model's training text; None where that cannot be read
    scaling: Scaling | None = None
    answer: str | None = None  # the conclusion from `scaling`, in a few sentences
    why: str | None = None  # with `--why`, a sentence on where the gap lies. It is the first of the `notes` too.


class Spending(Result):
    """What training an arm took."""

    flops: int
    steps: int
    bytes_trained: int
    epochs: float
    seconds: float


class TrainedArm(ModelSize, Spending, ArmScore):
    setups: list[str] | None = None  # as in `Origin`; None if they were not recorded
    target_bytes_per_unit: float | None
    bpe_agreement: float | None
    sample: str  # some held-out text, with the arm's boundaries marked


class RunResults(Verdicts):
    """What a run's results.json holds."""

    arms: dict[str, TrainedArm]  # type: ignore[assignment]
    split: str
    corpus: CorpusSizes
    mixture: list[MixedSource]
    overlap: dict[str, Overlap]  # of each held-out split with the training text
    versions: dict[str, str]
    hardware: dict[str, object]
