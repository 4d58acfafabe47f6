"""Settings of decoding, and of scoring what is decoded. Neither affects training."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from textkiln.config.base import Count, Positive, Settings, Whole, as_list

Metric = Literal["rouge", "bleu", "chrf", "meteor", "lese"]


class Generation(Settings):
    """Greedy, unless `beams` or `sample` is set."""

    beams: Count = 1
    length_penalty: float = 1.0
    """A beam's score is its log-probability over its length to this power."""
    sample: bool = False
    temperature: Positive = 1.0
    top_k: Whole = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    no_repeat_ngram: Whole = 0
    max_length: Count | None = None
    """Tokens to write at most. By default, as many as a target may have."""
    examples: Count | None = None
    """Distinct sources per corpus. By default all."""
    splits: Annotated[list[Literal["valid", "test"]], BeforeValidator(as_list)] | None = None
    """By default the test split or, if there is none, the validation split."""

    @model_validator(mode="after")
    def _one_strategy(self) -> Self:
        if self.sample and self.beams > 1:
            raise ValueError("choose either beam search or sampling")
        return self


class Scoring(Settings):
    metrics: Annotated[list[Metric], BeforeValidator(as_list)] = ["rouge"]
    stem: bool = True
    """For ROUGE and METEOR, in the languages that have a stemmer."""
    lowercase: bool = False
    """For BLEU, chrF and LESE. ROUGE and METEOR always ignore case."""
    bootstrap_samples: Count = 1000
