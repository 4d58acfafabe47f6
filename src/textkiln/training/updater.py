"""One update of the weights, and the state that updates build up."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from textkiln.cluster.pulse import Phase
from textkiln.cluster.world import World
from textkiln.config.schedule import learning_rate
from textkiln.objectives.base import Objective, to_device
from textkiln.stream.permutation import hashed
from textkiln.training.loader import Update
from textkiln.training.optimizers import build_optimizer, prepare_step
from textkiln.training.parallel import Placed

OPTIMIZER_STATE = "optimizer.safetensors"

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_TO_DOUBLE_SCALE = 1000


class Updater:
    def __init__(self, objective: Objective, placed: Placed, dtype: torch.dtype, world: World) -> None:
        self._objective, self._run, self._world, self.placed = objective, objective.run, world, placed
        self._optimizer = build_optimizer(self._run.settings.optimizer, placed)
        self._scales_loss = dtype == torch.float16
        self.loss_scale = _FIRST_LOSS_SCALE if self._scales_loss else 1.0

    def rate(self, step: int) -> float:
        settings = self._run.settings
        return learning_rate(settings.schedule, settings.optimizer.lr, step - 1, self._run.steps)

    def apply(self, step: int, update: Update, counts: Sequence[float], most_batches: int) -> Tensor:
        """`counts` and `most_batches` are over all ranks. Gives this rank's summed terms, then the gradient's norm.

        The result stays on the device: only fp16 makes the host wait here.
        """
        settings = self._run.settings.optimizer
        sums, norm = self.accumulate(step, update, counts, most_batches)
        # An overflow repeats the update with a smaller scale. Dropping it would make the data depend on the card.
        while self._scales_loss and self.loss_scale > 1 and not norm.isfinite():
            self.loss_scale /= 2
            sums, norm = self.accumulate(step, update, counts, most_batches)
        if self._scales_loss and step % _STEPS_TO_DOUBLE_SCALE == 0:
            self.loss_scale *= 2
        if settings.clip_norm:
            torch._foreach_mul_(self._gradients(), (settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        prepare_step(self._optimizer, settings, step, self.rate(step))
        self._optimizer.step()
        return torch.cat([sums, norm[None]])

    def accumulate(
        self, step: int, update: Update, counts: Sequence[float], most_batches: int
    ) -> tuple[Tensor, Tensor]:
        """Leave the gradient of the whole update's loss in the parameters."""
        world, terms, batches = self._world, self._objective.terms, update["batches"]
        self._optimizer.zero_grad()
        # Dropout is seeded by the step, so a checkpoint needs no generator state.
        torch.manual_seed(int(hashed(self._run.settings.seed, step, world.rank)[0]))
        sums = torch.zeros(len(terms), device=world.device)
        passes = most_batches if self.placed.sharded else max(1, len(batches))
        for index in range(passes):
            real, last = index < len(batches), index == passes - 1
            world.pulse.at(Phase.COMPUTING)
            self.placed.before_pass(last)
            losses = self.placed.losses(to_device(batches[index] if real else update["filler"], world.device))
            factor = real * self.loss_scale * world.size  # FSDP averages over ranks
            parts = [losses[term] * (factor / (count or 1)) for term, count in zip(terms, counts, strict=True)]
            if last:
                world.pulse.at(Phase.REDUCING_GRADIENTS)
            torch.stack(parts).sum().backward()
            if real:
                sums += torch.stack([losses[term].detach() for term in terms])
        gradients = self._gradients()
        if self._scales_loss:
            torch._foreach_div_(gradients, self.loss_scale)
        square = torch.stack(torch._foreach_norm(gradients)).square().sum()
        if self.placed.sharded:
            torch.distributed.all_reduce(square)
        return sums, square.sqrt()

    def _gradients(self) -> list[Tensor]:
        """This rank's parts, as plain tensors."""
        gradients = [parameter.grad for parameter in self.placed.parameters.values() if parameter.grad is not None]
        return [getattr(gradient, "_local_tensor", gradient) for gradient in gradients]

    @torch.no_grad()
    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Whole copies of the weights and the optimizer's state in rank 0's memory. All ranks call this together."""
        weights: dict[str, Tensor] = {}
        state: dict[str, Tensor] = {}
        for name, parameter in self.placed.parameters.items():
            moments = self._optimizer.state.get(parameter, {})
            entries = [(weights, name, parameter), *((state, f"{name}/{key}", moments[key]) for key in sorted(moments))]
            for collection, key, tensor in entries:
                whole = self.placed.whole(tensor)
                if self._world.is_first:
                    collection[key] = whole.to("cpu", copy=True).contiguous()
        return weights, state

    def restore(self, checkpoint: Path, loss_scale: float) -> None:
        with safe_open(checkpoint / OPTIMIZER_STATE, "pt") as saved:
            for entry in saved.keys():  # noqa: SIM118 (not a dict)
                name, key = entry.split("/")
                parameter = self.placed.parameters[name]
                self._optimizer.state[parameter][key] = self.placed.like(parameter, saved.get_tensor(entry).clone())
        if self._scales_loss and loss_scale > 1:
            self.loss_scale = loss_scale
