"""A softmax in two steps (Goodman, 2001), which is exact and scores only a few of the head's rows at each position.

The first step chooses one of the most frequent units, or a group of the others. The second chooses within the group.
A group's units are neighbours in the order of their bytes, so they mostly begin alike.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hchunk.kernels.loss import Boost, cross_entropy, raise_logits_
from hchunk.kernels.row_dots import row_dots
from hchunk.tokenizers import Ids


def most_frequent(windows: Sequence[Ids], orders: Sequence[int], count: int) -> Ids:
    """Return the `count` most frequent units of `windows`, best first. It has no use for `orders`."""
    return np.argsort(-np.bincount(np.concatenate(windows), minlength=count), kind="stable")[:count]


class Groups(nn.Module):
    """The map to the groups' logits. The network's head has the units' own rows.

    A boost raises its unit's logit and that of the unit's group, so that either step can follow a copier's guess. This
    is no `nn.Linear`, which peft would replace with an adapter.
    """

    order: Tensor  # the frequent units, and then each group's

    def __init__(self, width: int, vocab_size: int, frequent: int) -> None:
        """Units that would not fill a last group are added to the `frequent` ones."""
        super().__init__()
        size = math.isqrt(vocab_size - frequent - 1) + 1
        self.weight = nn.Parameter(torch.zeros((vocab_size - frequent) // size, width))
        self.size, self.frequent = size, vocab_size - len(self.weight) * size
        self.register_buffer("order", torch.arange(vocab_size))

    def combine(self, logits: Tensor, x: Tensor, boosts: list[Boost]) -> Tensor:
        """Return logits whose softmax is the product of both steps. `logits` are the head's, with their boosts."""
        place, choice = self._places()
        frequent, grouped = logits.float().index_select(1, self.order).tensor_split([self.frequent], 1)
        of_groups = F.linear(x, self.weight).float()
        for units, amounts in boosts:
            group = choice[units] - self.frequent
            of_groups = raise_logits_(of_groups, Boost(group.clamp(min=0), amounts * (group >= 0)))
        grouped = grouped.unflatten(1, (-1, self.size)).log_softmax(2) + of_groups[:, :, None]
        return torch.cat([frequent, grouped.flatten(1)], 1).index_select(1, place)

    def cross_entropy(
        self, head: Tensor, x: Tensor, boosts: list[Boost], targets: Tensor, *, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        """As `kernels.loss.cross_entropy`, but only the target's group is scored. The entropy is the first step's.

        `head` is the weight of the network's head, [vocabulary, D].
        """
        place, choice = self._places()
        chosen = torch.where(targets < 0, -1, choice[targets.clamp(min=0)])
        is_grouped, start = chosen >= self.frequent, self.frequent + (chosen - self.frequent).clamp(min=0) * self.size
        members = self.order[start[:, None] + torch.arange(self.size, device=x.device)]
        first = F.linear(x, torch.cat([head.index_select(0, self.order[: self.frequent]), self.weight])).float()
        second = row_dots(x, head, torch.where(is_grouped[:, None], members, -1))
        for units, amounts in boosts:
            first = raise_logits_(first, Boost(choice[units], amounts))
            within = (place[units] - start[:, None]).clamp(0, self.size - 1)
            second = raise_logits_(second, Boost(within, amounts * (choice[units] == chosen[:, None])))
        nats, entropy = cross_entropy(first, chosen, with_entropy=with_entropy)
        wanted = torch.where(is_grouped, place[targets.clamp(min=0)] - start, -1)
        return nats + cross_entropy(second, wanted, with_entropy=False)[0], entropy

    def flops(self, lengths: Ids) -> int:
        return 2 * self.weight.numel() * int(lengths.sum())

    def select(self, ranked: Ids, pieces: Sequence[bytes]) -> None:
        """Arrange the units. `ranked` is from `most_frequent`, and `pieces` has each unit's bytes."""
        frequent = ranked[ranked < len(pieces)][: self.frequent].tolist()
        others = sorted(set(range(len(pieces))) - set(frequent), key=lambda unit: (pieces[unit], unit))
        self.order.copy_(torch.tensor(frequent + others))

    def of_units(self) -> Tensor:
        """[vocabulary, D]: the row of each unit's group, or zeros for a frequent unit."""
        return F.pad(self.weight, (0, 0, self.frequent, 0))[self._places()[1]]

    def _places(self) -> tuple[Tensor, Tensor]:
        """Return each unit's place in `order`, and the first step's choice for it: that place, or its group's."""
        places = torch.arange(len(self.order), device=self.order.device)
        place = torch.empty_like(places).scatter(0, self.order, places)
        return place, torch.minimum(place, self.frequent + (place - self.frequent).clamp(min=0) // self.size)
