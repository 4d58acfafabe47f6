"""Placing a model on its ranks. FSDP2 serves both layouts, and mixed precision: a mesh of (ranks, 1) replicates."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from textkiln.cluster.world import World
from textkiln.config.performance import Performance
from textkiln.errors import UserError
from textkiln.models.loading import cast_exact_buffers, layers_of
from textkiln.objectives.base import Batch, Objective


class _Losses(nn.Module):
    """The root module, so that the fused head runs while FSDP has its weights gathered."""

    def __init__(self, objective: Objective, model: Any) -> None:
        super().__init__()
        self.objective, self.model = objective, model

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.objective.sums(self.model, batch)


class Placed:
    """A model whose master weights, gradients and their reduction are fp32, whatever it computes in."""

    def __init__(
        self,
        objective: Objective,
        model: Any,
        performance: Performance,
        dtype: torch.dtype,
        compiled: bool,
        world: World,
    ) -> None:
        self.sharded = performance.shard_weights and world.size > 1
        if performance.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{type(model).__name__} has no activation checkpointing. Turn the setting off.")
            model.gradient_checkpointing_enable({"use_reentrant": False})
        cast_exact_buffers(model, dtype)
        layers = layers_of(model)
        if compiled:
            # Layers of one class share the limit, and differ by position, mask, shape and mode.
            torch._dynamo.config.recompile_limit = 64
            objective.head.compile()
            for layer in layers:
                layer.compile()
        self.losses = _Losses(objective, model).train()
        if world.size > 1 or dtype != torch.float32:
            shape, names = ((world.size,), ("shard",)) if self.sharded else ((world.size, 1), ("copy", "shard"))
            mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
            policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
            uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
            # Layers that share weights, as a tied encoder and decoder do, must stay in one group: the root's.
            for layer in (layer for layer in layers if all(uses[parameter] == 1 for parameter in layer.parameters())):
                fully_shard(layer, mesh=mesh, mp_policy=policy, reshard_after_forward=self.sharded)
            fully_shard(self.losses, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        else:
            model.to(world.device)
        # Taken now: between a forward and a backward pass, the modules hold gathered copies instead.
        self.parameters: dict[str, nn.Parameter] = dict(model.named_parameters())

    def before_pass(self, last: bool) -> None:
        """Copies reduce once per update. Shards reduce in every pass, as whole gradients are what they cannot hold."""
        if isinstance(self.losses, FSDPModule) and not self.sharded:
            self.losses.set_requires_gradient_sync(last)
            self.losses.set_reshard_after_backward(last)

    def whole(self, tensor: Tensor) -> Tensor:
        """With shards, all ranks must call this together."""
        if not isinstance(tensor, DTensor):
            return tensor
        return tensor.full_tensor() if self.sharded else tensor.to_local()

    @staticmethod
    def like(parameter: Tensor, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that every rank has whole, laid out as the parameter is."""
        whole = whole.to(parameter.device)
        if not isinstance(parameter, DTensor) or whole.shape != parameter.shape:
            return whole
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
