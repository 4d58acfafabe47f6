"""What objectives share that train a decoder to write a target for a source."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from textkiln.models import bart
from textkiln.models.loading import load_config, load_pretrained
from textkiln.objectives.base import Batch, Example, Objective, mask_or_none
from textkiln.stream.batching import Shape


class EncoderDecoder(Objective):
    """Examples have a "source" and a "target", both with their special tokens."""

    @property
    def auto_class(self) -> Any:
        return transformers.AutoModelForSeq2SeqLM

    def build_model(self) -> Any:
        sizes, folder = self.run.settings.model, self.run.initial_model
        if not folder:
            return bart.build(sizes, self.vocabulary, self.max_length)
        return load_pretrained(
            self.auto_class, folder, load_config(folder, sizes.dropout), self.vocabulary, self.max_length
        )

    def length(self, example: Example) -> int:
        return max(len(example["source"]), len(example["target"]))

    def collate(self, examples: Sequence[Example], shape: Shape) -> Batch:
        source, real = shape.pad([example["source"] for example in examples], self.vocabulary.pad)
        target, scored = shape.pad([example["target"] for example in examples], self.vocabulary.pad)
        return {
            "source": source,
            "real": mask_or_none(real),
            "target": target,
            "scored": np.flatnonzero(scored),
            "counts": {"loss": int(scored.sum())},
            "tokens": int(real.sum() + scored.sum()),
        }

    @staticmethod
    def _decoder_inputs(model: Any, batch: Batch) -> Tensor:
        return functional.pad(batch["target"][:, :-1], (1, 0), value=model.config.decoder_start_token_id)

    def _before_head(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        hidden = bart.decode(model, batch["source"], batch["real"], self._decoder_inputs(model, batch))
        return hidden.flatten(0, 1).index_select(0, batch["scored"]), model.lm_head.weight, model.final_logits_bias[0]

    def sums(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return self.head(*self._before_head(model, batch), batch["target"].flatten()[batch["scored"]])._asdict()

    def metrics(self, sums: dict[str, np.ndarray], counts: dict[str, float]) -> dict[str, float]:
        means = {name: float(value) / counts["loss"] for name, value in sums.items()}
        return {"loss": means["loss"], "perplexity": math.exp(min(means["nll"], 700)), "accuracy": means["correct"]}

    def logits(self, model: Any, batch: Batch) -> Tensor:
        return functional.linear(*self._before_head(model, batch))

    def stock_logits(self, model: Any, batch: Batch) -> Tensor:
        inputs = self._decoder_inputs(model, batch)
        logits: Tensor = model(input_ids=batch["source"], attention_mask=batch["real"], decoder_input_ids=inputs).logits
        return logits.flatten(0, 1)[batch["scored"]]

    def show(self, model: Any, example: Example) -> dict[str, str]:
        source = torch.tensor(example["source"], device=model.device)[None]
        room = min(self.max_length, 2 * len(example["target"]))
        greedy = {"num_beams": 1, "do_sample": False, "no_repeat_ngram_size": 0, "min_length": 0}
        written = model.generate(
            input_ids=source, attention_mask=torch.ones_like(source), max_length=room + 1, **greedy
        )
        return {
            "input": self.vocabulary.decode(example["source"]),
            "output": self.vocabulary.decode(written[0], keep_special=False),
            "expected": self.vocabulary.decode(example["target"], keep_special=False),
        }
