"""Sums of the loss terms and of the matcher's counts over the steps of an epoch."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# What one step adds, as scalars: `NAME_loss` for each loss term, and the counts `positives`, `objects` and `steps`.
StepTotals = dict[str, Tensor]


class EpochTotals:
    """Keeps one member's sums on its device, so that no training step waits for them."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def reset(self, device: torch.device) -> None:
        """Sets each sum to zero. The names stay, so that all ranks reduce the same sums even if one takes no step."""
        self.sums = {name: torch.zeros((), device=device) for name in self.sums}

    def are_finite(self) -> bool:
        return not self.sums or bool(torch.stack(list(self.sums.values())).isfinite().all())

    def means(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> dict[str, float]:
        """Returns the mean loss, the mean of each of its terms, and the positives per object. Empty without a step."""
        if not self.sums:
            return {}
        values = sum_over_ranks(torch.stack(list(self.sums.values()))).tolist()
        sums = dict(zip(self.sums, values, strict=True))
        if not sums["steps"]:
            return {}
        terms = {name: total for name, total in sums.items() if name.endswith("_loss")}
        return {
            "loss": sum(terms.values()) / sums["steps"],
            **{name: total / sums["steps"] for name, total in terms.items()},
            "positives_per_object": sums["positives"] / max(1, sums["objects"]),
        }


def add_steps(steps: Iterable[tuple[EpochTotals, StepTotals]]) -> None:
    """Adds each step to its member's totals, with one call to the device for all of them."""
    sums, values = [], []
    for totals, step in steps:
        for name, value in step.items():
            if name not in totals.sums:
                totals.sums[name] = torch.zeros((), device=value.device)
            sums.append(totals.sums[name])
            values.append(value)
    torch._foreach_add_(sums, values)
