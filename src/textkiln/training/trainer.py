"""Setting up everything that the loop works with, from the newest checkpoint, and saving it again."""

import logging
import resource
import time
from dataclasses import asdict
from typing import Any

import torch

from textkiln.cluster.pulse import Phase
from textkiln.cluster.world import World
from textkiln.config.run import ResolvedRun
from textkiln.errors import UserError
from textkiln.evaluation.scoring import Scorer
from textkiln.files import digest, sync
from textkiln.models.attention import enable_kernel
from textkiln.models.compiling import CompileCache, compile_layers, graphs_compiled, should_compile
from textkiln.models.flops import peak_tflops
from textkiln.models.hardware import compute_dtype, micro_batch_shape
from textkiln.models.loading import WEIGHTS, cast_exact_buffers, load_weights
from textkiln.objectives import objective_of
from textkiln.stream.order import Order, describe_mix
from textkiln.training import checkpoints
from textkiln.training.journal import Diverged, Journal, Progress
from textkiln.training.loader import Updates
from textkiln.training.memory import Room
from textkiln.training.parallel import Losses, Placed
from textkiln.training.record import LaunchRecord
from textkiln.training.replicated import Replicated
from textkiln.training.sharded import Sharded
from textkiln.training.updater import OPTIMIZER_STATE, Updater
from textkiln.training.validation import Validator

log = logging.getLogger(__name__)


class Trainer:
    def __init__(self, run: ResolvedRun, world: World) -> None:
        began = time.monotonic()
        self.run, self.world, self.folder = run, world, run.files
        performance = run.settings.performance
        checkpoint, progress = world.share(checkpoints.starting_point(run) if world.is_first else None)[0]
        self.progress = Progress(**progress)
        self.saved_step, self.saved_at = self.progress.step, time.monotonic()

        self.objective = objective = objective_of(run)
        torch.manual_seed(run.settings.seed)
        model = objective.build_model()
        if checkpoint:
            load_weights(model, checkpoint)
        objective.speed_up(model)
        dtype = compute_dtype(performance, world.device, model.config.model_type)
        self._compile_cache = CompileCache(self.folder.path, world.hardware)
        if compiled := should_compile(performance, world.device):
            self._compile_cache.load()
            compile_layers(model, objective.one_length)
            objective.head.compile()
            if objective.packs and world.device.type == "cuda":
                enable_kernel(model.config.hidden_size // model.config.num_attention_heads, dtype, world.device)
        room, order = self._room(model, dtype), Order.of(run)
        placed = self._place(model, dtype)
        self.updates = Updates(objective, order, room, world.rank, world.size)
        self.updater = Updater(placed, self.updates, dtype, compiled, world)
        if checkpoint:
            self.updater.restore(checkpoint, self.progress.loss_scale)

        scorer = Scorer(objective, placed.losses, room.shape, world, lockstep=placed.sharded)
        self.validator = Validator(run, scorer, room, model, len(order.examples))
        peak = performance.peak_tflops or peak_tflops(world.hardware, dtype)
        self.journal = Journal(self.folder.metrics, objective.terms, self.progress, world, peak)
        self.writer = checkpoints.Writer(self.folder, run.settings.checkpoint.keep_last)

        facts = {
            "from_step": self.progress.step,
            "ranks": world.size,
            "device": world.device.type,
            "hardware": world.hardware,
            "precision": str(dtype).removeprefix("torch."),
            "parameters": sum(parameter.numel() for parameter in placed.parameters.values()),
            "compiled": compiled,
            "micro_batch_tokens": room.shape.tokens,
            "setup_seconds": round(time.monotonic() - began, 2),
        }
        self.record = LaunchRecord(run, **facts) if world.is_first else None
        layout = f"{world.size} rank(s), {world.hardware}, {facts['precision']}"
        layout += ", compiled" * compiled + ", sharded" * placed.sharded
        log.info(
            "Training %s from step %d: %s parameters; %s.",
            run.name,
            self.progress.step,
            f"{facts['parameters']:,}",
            layout,
        )
        log.info("%s", "\n".join(describe_mix(run, order, self.progress.step)))

    def _room(self, model: Any, dtype: torch.dtype) -> Room:
        objective, world, performance = self.objective, self.world, self.run.settings.performance
        needs = (objective.holds_logits, objective.packs, world.size)
        shape = micro_batch_shape(performance, model, objective.max_length, world.device, dtype, *needs)
        # What did not fit says nothing of other hardware or settings.
        conditions = [world.hardware, str(dtype), shape.tokens, performance.activation_checkpointing]
        conditions.append(world.size if performance.shard_weights else 1)
        return Room(shape, self.folder.memory_note(digest(conditions)))

    def _place(self, model: Any, dtype: torch.dtype) -> Placed:
        performance = self.run.settings.performance
        if performance.activation_checkpointing:
            if not model.supports_gradient_checkpointing:
                raise UserError(f"{type(model).__name__} has no activation checkpointing. Turn the setting off.")
            model.gradient_checkpointing_enable({"use_reentrant": False})
        cast_exact_buffers(model, dtype)
        layout = Sharded if performance.shard_weights and self.world.size > 1 else Replicated
        return layout(Losses(self.objective, model).train(), dtype, self.world)

    def save(self, keep: bool = False) -> None:
        """All ranks call this together. It returns once rank 0 has a copy; the writing goes on in the background."""
        progress = self.progress
        self.saved_at = time.monotonic()
        if progress.step == self.saved_step:
            return
        self.journal.settle()
        self.world.pulse.at(Phase.SAVING)
        self.writer.wait()  # first, so that memory holds one copy at most
        weights, state = self.updater.snapshot()
        # A finite gradient can still overflow a weight, and no loss has seen these weights yet.
        if not self.world.gather([all(weight.isfinite().all() for weight in weights.values())]).all():
            raise Diverged(progress.step, "the weights are not finite")
        self.saved_step, progress.loss_scale = progress.step, self.updater.loss_scale
        if self.record:
            sync(self.folder.metrics)  # a checkpoint must not outlive the lines before it
            record = {"fingerprint": self.run.fingerprint, "progress": asdict(progress)}
            self.writer.start(progress.step, {WEIGHTS: weights, OPTIMIZER_STATE: state}, record, keep)
            self._compile_cache.save()
            self.record.update(to_step=progress.step, compiled_graphs=graphs_compiled())

    def close(self, ending: str) -> None:
        on_gpu = self.world.device.type == "cuda"
        host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peaks = self.world.gather([host_bytes, torch.cuda.max_memory_reserved() if on_gpu else 0]).max(0)
        self.writer.wait()
        if self.record:
            memory = {"peak_host_bytes": int(peaks[0]), "peak_gpu_bytes": int(peaks[1])}
            self.record.update(
                ending=ending, to_step=self.saved_step, save_seconds=round(self.writer.seconds, 2), **memory
            )
