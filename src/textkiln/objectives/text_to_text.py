"""Writing a target for a source, with whichever family of model the run starts from."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch
import transformers

from textkiln.config.objectives import TextToText as Settings
from textkiln.config.run import ResolvedRun
from textkiln.errors import UserError
from textkiln.models import generative
from textkiln.models.loading import load_config
from textkiln.objectives.base import Example, Objective
from textkiln.objectives.causal import Causal
from textkiln.objectives.encoder_decoder import EncoderDecoder
from textkiln.objectives.tokens import TokenObjective
from textkiln.shards.dataset import Examples, Row
from textkiln.stream.draw import Draw


class TextToText(TokenObjective):
    needs_token = "eos"

    def __init__(self, run: ResolvedRun) -> None:
        super().__init__(run)
        assert isinstance(run.settings.objective, Settings)
        self.settings = run.settings.objective
        self.head.smoothing = self.settings.label_smoothing
        self.source_length, self.target_length = self.settings.lengths(run.settings.max_length)

    @abstractmethod
    def prompt(self, row: Row) -> np.ndarray:
        """What the model is given to write a target from."""

    def _with_plain_decoding(self, model: Any) -> Any:
        """A checkpoint's own beams and least length were meant for its own task."""
        start = getattr(model.config, "decoder_start_token_id", None)
        ids = {
            "eos_token_id": self.vocabulary.eos,
            "pad_token_id": self.vocabulary.pad,
            "decoder_start_token_id": start,
        }
        model.generation_config = transformers.GenerationConfig(max_new_tokens=self.target_length, **ids)
        return model


class WithEncoder(TextToText, EncoderDecoder):
    def __init__(self, run: ResolvedRun) -> None:
        super().__init__(run)
        self.max_length = max(self.source_length, self.target_length)
        self._warm_started = bool(self.initial_config) and generative.family(self.initial_config) == "encoder"

    def build_model(self) -> Any:
        run, vocabulary = self.run, self.vocabulary
        if run.initial_model and self._warm_started:
            tied = self.settings.tie_encoder_decoder
            model = generative.warm_start(run.initial_model, self.initial_config, vocabulary, self.max_length, tied)
        elif not run.initial_model and run.settings.model.architecture == "mt5":
            model = generative.build_mt5(run.settings.model, vocabulary)
        else:
            model = super().build_model()
        return self._with_plain_decoding(model)

    def before_saving(self, model: Any) -> None:
        if self._warm_started:
            generative.untie(model)

    def prompt(self, row: Row) -> np.ndarray:
        if "source" not in row.tokens:
            raise UserError(
                "An encoder-decoder needs the roles source and target. Only causal models train on text alone."
            )
        return self.vocabulary.wrap(row.tokens["source"], self.source_length)

    def example(self, draw: Draw) -> Example:
        source, target = self.prompt(draw.row), self.vocabulary.wrap(draw.row.tokens["target"], self.target_length)
        if (self.initial_config and self.initial_config.model_type == "encoder-decoder") or self._warm_started:
            target = target[len(self.vocabulary.prefix) :]  # this decoder starts from the opening token
        return {"source": source, "target": target, "weight": self.weight(draw.row)}


class WithoutEncoder(TextToText, Causal):
    """A pair is laid out as source, end token, target, end token. Only the last two are scored."""

    def __init__(self, run: ResolvedRun) -> None:
        super().__init__(run)
        if any(Examples.of(dataset, "train").shards[0]["role"] == "source" for dataset in run.datasets.values()):
            self.max_length = self.source_length + self.target_length

    def build_model(self) -> Any:
        if self.initial_config:
            return self._with_plain_decoding(self.load_initial())
        return self._with_plain_decoding(
            generative.build_gpt2(self.run.settings.model, self.vocabulary, self.max_length)
        )

    def prompt(self, row: Row) -> np.ndarray:
        opening = self.vocabulary.prefix
        kept = row.tokens["source"][: self.source_length - 1 - len(opening)]
        return np.concatenate([opening, kept, [self.vocabulary.eos]]).astype(np.int64)

    def example(self, draw: Draw) -> Example:
        row, end = draw.row, self.vocabulary.eos
        if row.document_starts is not None:
            return {"tokens": np.insert(row.tokens["text"], row.document_starts, end), "first_scored": 1, "weight": 1.0}
        prompt = self.prompt(row)
        tokens = np.concatenate([prompt, row.tokens["target"][: self.target_length - 1], [end]])
        return {"tokens": tokens, "first_scored": len(prompt), "weight": self.weight(row)}

    @staticmethod
    def _given(example: Example) -> int:
        """Of plain text, half is shown as the input."""
        return int(example["first_scored"] if example["first_scored"] > 1 else max(1, len(example["tokens"]) // 2))

    def describe(self, example: Example) -> dict[str, str]:
        halves = zip(("input", "expected"), np.split(example["tokens"], [self._given(example)]), strict=True)
        return {heading: self.vocabulary.decode(ids, keep_special=False) for heading, ids in halves}

    def answer(self, model: Any, example: Example) -> str:
        given = self._given(example)
        prompt = torch.tensor(example["tokens"][:given], device=model.device)[None]
        room = min(64, self.max_length - given)
        written = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=room)
        return self.vocabulary.decode(written[0, given:], keep_special=False)


def _by_model(run: ResolvedRun) -> Objective:
    if run.initial_model:
        causal = generative.family(load_config(run.initial_model, None)) == "causal"
    else:
        causal = run.settings.model.architecture == "gpt2"
    return WithoutEncoder(run) if causal else WithEncoder(run)


OBJECTIVE = _by_model
