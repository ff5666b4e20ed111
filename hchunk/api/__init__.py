"""What `import hchunk` offers."""

from hchunk.api.evaluation import evaluate
from hchunk.api.model import Model, export_boundaries, load
from hchunk.api.preparation import plan
from hchunk.api.run import train
from hchunk.evaluation.scoring import Score

__all__ = ["Model", "Score", "evaluate", "export_boundaries", "load", "plan", "train"]
