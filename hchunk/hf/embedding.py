"""The network's embedding, with what transformers expects of `get_input_embeddings`."""

import torch.nn.functional as F
from torch import Tensor

from hchunk.config import ArmConfig
from hchunk.model.embedding import Embedding
from hchunk.model.sequences import Sequences


class InputEmbeddings(Embedding):
    """The network calls it with sequences. Called with ids, it gives their rows of `weight`, with no n-grams."""

    def __init__(self, vocab_size: int, arm: ArmConfig) -> None:
        super().__init__(vocab_size, arm)
        self.num_embeddings, self.embedding_dim = self.units.shape

    @property
    def weight(self) -> Tensor:
        """A copy, with a row for each id. The parameter, `units`, has the start token's row first."""
        return self.units.roll(-1, 0)

    def forward(self, given: Sequences | Tensor) -> Tensor:
        return F.embedding(given, self.weight) if isinstance(given, Tensor) else super().forward(given)
