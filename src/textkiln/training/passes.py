"""One micro-batch's forward and backward pass. Where launching its kernels takes longer than running them, it is
recorded once as a CUDA graph and replayed."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from textkiln.cluster.world import World
from textkiln.models.flops import flops_per_workload
from textkiln.models.loading import layers_of
from textkiln.objectives.base import Batch, to_device
from textkiln.training.parallel import Placed

# An H100 does this many in about 2 ms, and the host needs up to as long to launch a layer's kernels.
_FLOPS_PER_LAUNCHED_LAYER = 1e12
_MOST_GRAPHS = 128


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    terms: Tensor


class Passes:
    def __init__(self, placed: Placed, world: World) -> None:
        self._placed, self._world = placed, world
        objective, model = placed.losses.objective, placed.losses.model
        performance = objective.run.settings.performance
        self.flops = flops_per_workload(model)
        self.may_replay = (
            performance.cuda_graphs
            and world.device.type == "cuda"
            and objective.replayable(model)
            and not (placed.sharded or performance.activation_checkpointing)
        )
        self._small = _FLOPS_PER_LAUNCHED_LAYER * len(layers_of(model))
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: Counter[Hashable] = Counter()

    @property
    def recorded(self) -> int:
        return len(self._graphs)

    def run(self, batch: Batch, factors: list[float], last: bool) -> Tensor:
        """Add the gradient of the terms times their factors. The terms that it gives last until the next pass."""
        arrays = {key: value for key, value in batch.items() if isinstance(value, np.ndarray)}
        arrays["factors"] = np.array(factors, np.float32)
        # A graph sends no gradients while it runs, so it must gain more where it would.
        small = self._small / (4 if last and self._world.size > 1 else 1)
        if self.may_replay and self.flops @ batch["workload"] < small and (graph := self._graph_for(arrays)):
            for key, array in arrays.items():
                graph.inputs[key].copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)
            graph.graph.replay()
            return graph.terms
        if last:
            self._placed.reduce_in_next_pass()
        return self._compute(to_device(arrays, self._world.device))

    def _compute(self, batch: Batch) -> Tensor:
        sums = self._placed.losses(batch)
        terms = torch.stack([sums[term] for term in self._placed.losses.objective.terms])
        terms.backward(batch["factors"])
        return terms.detach()

    def _graph_for(self, arrays: Batch) -> _Graph | None:
        """A shape runs plainly the first time, as compiling and choosing kernels cannot be recorded."""
        shape = tuple(array.shape for array in arrays.values())
        if shape not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            self._seen[shape] += 1
            if self._seen[shape] > 1:
                graph, inputs = torch.cuda.CUDAGraph(), to_device(arrays, self._world.device)
                # They run one at a time and keep nothing but their terms, so all can use the same memory.
                pool = next((earlier.graph.pool() for earlier in self._graphs.values()), None)
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    terms = self._compute(inputs)
                self._graphs[shape] = _Graph(graph, inputs, terms)
        return self._graphs.get(shape)

    def stop_replaying(self) -> bool:
        """Graphs hold memory of their own. Says whether that frees any."""
        had_graphs = self.may_replay and any(times > 1 for times in self._seen.values())
        self.may_replay = False
        self._graphs.clear()
        return had_graphs
