"""Adafactor as T5's fine-tuning uses it: an external rate, no momentum, and no scaling by a parameter's size.

`torch.optim.Adafactor` always scales by parameter size, so it is another optimizer.
"""

from typing import Any

import torch

from textkiln.training.parallel import Placed

_DECAY_POWER = -0.8
_EPSILON = 1e-30


class Adafactor(torch.optim.Optimizer):
    """Every rank holds the statistics whole, as they are tiny. Each group needs its "step" set before an update."""

    def __init__(self, groups: list[dict[str, Any]], lr: float, placed: Placed) -> None:
        super().__init__(groups, {"lr": lr, "step": 1})
        self._placed = placed

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._direction(self._placed.whole(parameter.grad), self.state[parameter], group["step"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(self._placed.like(parameter, update), alpha=group["lr"])

    @staticmethod
    def _direction(gradient: torch.Tensor, state: dict[str, torch.Tensor], step: int) -> torch.Tensor:
        def running_mean(key: str, value: torch.Tensor) -> torch.Tensor:
            return state.setdefault(key, torch.zeros_like(value)).lerp_(value + _EPSILON, step**_DECAY_POWER)

        square = gradient.square()
        if gradient.dim() > 1:
            rows, columns = running_mean("rows", square.mean(-1)), running_mean("columns", square.mean(-2))
            update = torch.mul(gradient, (rows / rows.mean(-1, keepdim=True)).rsqrt()[..., None], out=square)
            update *= columns.rsqrt()[..., None, :]
        else:
            # With another shape than the parameter's, since state of the same shape is restored as shards.
            update = gradient * running_mean("squares", square[None]).rsqrt()[0]
        return update.div_((update.norm() / update.numel() ** 0.5).clamp(min=1))
