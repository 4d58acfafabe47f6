"""What a run will take, before it takes it. Only `textkiln check` imports this, as it needs torch."""

import math
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from textkiln import store
from textkiln.config.data import Corpus, PretrainedTokenizer, TrainedTokenizer
from textkiln.config.foreign import Binarised, is_checkpoint
from textkiln.config.objectives import Denoising, MaskedLM, NoisyClassification, TextToText
from textkiln.config.project import start_of
from textkiln.config.run import Run
from textkiln.corpus import binarised
from textkiln.corpus.survey import survey
from textkiln.errors import UserError
from textkiln.files import local_path, read_record
from textkiln.models import hardware, skeleton
from textkiln.models.flops import flops_per_workload, workload
from textkiln.models.loading import usable_positions
from textkiln.planning.plan import Plan
from textkiln.tokenization.build import fetch_tokenizer

BYTES_PER_TOKEN = 4
UTILISATION, PEAK_TFLOPS, LEAST_SECONDS = 0.35, 989.0, 0.005
# Weights and, for AdamW, two moments.
_CHECKPOINT_BYTES = {"adamw": 12, "adafactor": 4}


class Data(NamedTuple):
    """Of a corpus's training split, as a run divides it."""

    examples: float
    length: float
    target_length: float
    disk_bytes: float


class Estimate(NamedTuple):
    parameters: int
    vocabulary: int
    steps: int
    last_step: int
    tokens_per_update: float
    passes: dict[str, float]
    is_counted: bool
    """Whether the data figures come from shards, and not from a look at the files."""
    state_bytes: float
    example_bytes: float
    checkpoints: int
    checkpoint_bytes: float
    data_bytes: float
    gpu_hours: float
    pilot: dict[str, Any] | None


class Estimator:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._project = plan, plan.project
        self._survey = cache(lambda name: survey(name, self._project.corpora[name]))  # type: ignore[arg-type]
        self._size_of = cache(self._tokenizer_size)
        self._pretrained = cache(skeleton.of_pretrained)

    @staticmethod
    def _tokenizer_size(settings: PretrainedTokenizer) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            fetch_tokenizer(settings.identity(), f"{scratch}/tokenizer")
            return int(read_record(Path(scratch, "tokenizer", store.TOKENIZER_RECORD))["size"])

    def _model(self, name: str) -> Any:
        run, resolved = self._project.runs[name], self._plan.resolved(name)
        if parent := self._project.parent_of(run):
            return self._model(parent)
        if run.init_from:
            if not resolved and is_checkpoint(run.init_from):
                return None
            return self._pretrained(str(resolved.initial_model if resolved else local_path(run.init_from)))
        if resolved:
            size = read_record(Path(resolved.tokenizer, store.TOKENIZER_RECORD))["size"]
        elif isinstance(tokenizer := self._project.tokenizers.get(run.tokenizer or ""), TrainedTokenizer):
            size = tokenizer.vocab_size
        else:
            corpora = ((corpus, self._project.corpora[corpus]) for corpus in run.data)
            brought = (binarised.tokenizer_of(corpus, own) for corpus, own in corpora if isinstance(own, Binarised))
            size = self._size_of(tokenizer or next(brought))
        has_pairs = any("source" in self._project.corpora[corpus].roles for corpus in run.data)
        if isinstance(run.objective, TextToText) and run.model.architecture == "gpt2" and has_pairs:
            return skeleton.of_sizes(run.model, size, sum(run.objective.lengths(run.max_length)))
        return skeleton.of_sizes(run.model, size, run.max_length)

    @staticmethod
    def _counted(dataset: str) -> Data:
        shards = read_record(Path(dataset))["splits"]["train"]
        examples, own = sum(shard["examples"] for shard in shards), [Path(shard["path"]) for shard in shards]
        records = [read_record(path / "shard.json") for path in own if (path / "shard.json").exists()]
        files = [*(file for path in own for file in path.glob("*")), *(store.text_part(path.name) for path in own)]
        targets = sum(record.get("tokens", {}).get("target", 0) for record in records)
        disk = sum(file.stat().st_size for file in files if file.exists())
        return Data(examples, sum(shard["tokens"] for shard in shards) / examples, targets / examples, disk)

    def _guessed(self, name: str, run: Run) -> Data:
        corpus = self._project.corpora[name]
        role = run.objective.roles(set(corpus.roles))[0]
        layout = run.objective.layout(run.max_length, role)
        if isinstance(corpus, Corpus):
            documents, sizes = self._survey(name)
            if not sizes.get(role):
                raise UserError(f"corpora.{name} has no training text.")
            tokens = {each: size / BYTES_PER_TOKEN for each, size in sizes.items()}
        else:
            pairs = [pair for pair in binarised.find_pairs(name, corpus) if pair.split in (None, "train")]
            documents, tokens = 1.0, {role: sum(pair.paths[0].stat().st_size for pair in pairs) / 2}
        spans_documents = layout["kind"] == "packed" or layout.get("cross_documents")
        length = layout["tokens"] if spans_documents else min(layout["tokens"], tokens[role] / documents)
        examples = documents if layout["kind"] == "rows" else tokens[role] / length
        # Two bytes a token and its index, and the compressed text.
        disk = sum(tokens.values()) * 4.5 * isinstance(corpus, Corpus)
        return Data(examples, length, tokens.get("target", 0) / documents, disk)

    def estimate(self, name: str) -> Estimate | None:
        """None if its model is a checkpoint that is not converted yet."""
        run, resolved = self._project.runs[name], self._plan.with_shards(name)
        if (model := self._model(name)) is None:
            return None
        if run.init_from and run.max_length > (positions := usable_positions(model.config) or run.max_length):
            raise UserError(f"max_length is {run.max_length}, but {run.init_from} has only {positions} positions.")
        data = {c: self._counted(resolved.datasets[c]) if resolved else self._guessed(c, run) for c in run.data}
        weights = np.array([run.data[corpus] or own.examples for corpus, own in data.items()])
        shares = dict(zip(data, weights / weights.sum(), strict=True))
        per_epoch = sum(own.examples for own in data.values()) / run.batch_size
        steps = resolved.steps if resolved else run.steps or math.ceil((run.epochs or 0) * per_epoch)
        first = resolved.origin_step if resolved else self._first_step(run)
        each = np.sum([shares[corpus] * _example(run, model, own) for corpus, own in data.items()], 0)
        parameters = sum(parameter.numel() for parameter in model.parameters())

        resources = self._project.site.under(run.resources)
        ranks, peak = resources.nodes * resources.slurm_ranks, run.performance.peak_tflops or PEAK_TFLOPS
        seconds = max(run.batch_size * each[1] / (UTILISATION * peak * 1e12), LEAST_SECONDS * ranks)
        saving = run.checkpoint
        kept = (steps - first) // (saving.keep_every_steps or steps + 1) + len(run.milestones) + bool(saving.keep_best)
        pilot = store.RESULTS / "pilots" / f"{name}.json"
        return Estimate(
            parameters=parameters,
            vocabulary=model.get_input_embeddings().num_embeddings,
            steps=steps - first,
            last_step=steps,
            tokens_per_update=run.batch_size * each[0],
            passes={c: (steps - first) * run.batch_size * shares[c] / own.examples for c, own in data.items()},
            is_counted=resolved is not None,
            state_bytes=hardware.state_bytes(run.performance, model, ranks),
            example_bytes=run.max_length * hardware.bytes_per_token(run.performance, model, torch.bfloat16),
            checkpoints=saving.keep_last + 1 + kept,
            checkpoint_bytes=parameters * _CHECKPOINT_BYTES[run.optimizer.kind],
            data_bytes=sum(own.disk_bytes for own in data.values()),
            gpu_hours=(steps - first) * seconds / 3600,
            pilot=read_record(pilot) if pilot.exists() else None,
        )

    def _first_step(self, run: Run) -> int:
        parent, step = start_of(run)
        return (step or self._project.runs[parent].steps or 0) if run.continue_from else 0


def _example(run: Run, model: Any, data: Data) -> np.ndarray:
    """The real tokens and the FLOPs of a mean example."""
    objective, length = run.objective, data.length
    read = written = scored = 0.0
    if isinstance(objective, Denoising):
        read, written = length * (1 - 0.6 * objective.mask_share), length  # a span leaves a mask, and spans overlap
        scored = written
    elif isinstance(objective, TextToText) and data.target_length:
        scored = min(data.target_length, objective.lengths(run.max_length)[1])
        read, written = (length, scored) if model.config.is_encoder_decoder else (0, length + scored)
    elif isinstance(objective, TextToText):
        written = scored = length
    else:
        read, scored = length, length * objective.mask_share if isinstance(objective, MaskedLM) else 0
    tokens = read + written
    read = run.max_length if isinstance(objective, NoisyClassification) else read  # it reads its padding
    return np.array(
        [tokens, flops_per_workload(model) @ workload(np.array([read]), np.array([written]), round(scored))]
    )
