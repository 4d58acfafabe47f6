"""The settings of each objective, and what it needs of the data."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from textkiln.config.base import Count, Positive, Settings, Share, Whole


class ObjectiveSettings(Settings):
    """`kind` names the module in `textkiln.objectives`."""

    metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "accuracy")
    architectures: ClassVar[tuple[str, ...]] = ()
    """What it can train from scratch."""

    def roles(self, available: set[str]) -> tuple[str, ...]:
        """The roles that it reads of a corpus that has these. The first is divided by the layout."""
        return ("text",)

    def layout(self, max_length: int, role: str) -> dict[str, Any]:
        """How shards are divided into examples: a function of `shards.layouts` and its arguments."""
        return {"kind": "rows", "tokens": max_length}


class Denoising(ObjectiveSettings):
    architectures = ("bart",)

    kind: Literal["denoising"]
    mask_share: Share = 0.3
    """The lengths of all spans add up to this share of the units. Spans overlap, so somewhat less is hidden."""
    mask_unit: Literal["subword", "word"] = "subword"
    """What spans are made of."""
    mean_span_length: Positive = 3.0
    """Of the Poisson distribution. A span of length 0 inserts a mask."""
    masks_per_span: Literal["one", "none", "each-token"] = "one"
    """What takes the place of a span."""
    random_token_share: Share = 0.0
    """The share of masks that are a random token instead."""
    insert_share: Share = 0.0
    """Further masks inserted, as a share of the tokens."""
    shuffle_sentences: Share = 1.0
    """The share of a block's sentences that change places among themselves."""
    rotate: Share = 0.0
    """The chance that a block starts at a random token and wraps round."""
    cross_documents: bool = True
    """Whether a block may hold the end of one document and the start of the next."""

    def layout(self, max_length: int, role: str) -> dict[str, Any]:
        return {"kind": "blocks", "tokens": max_length - 2, "cross_documents": self.cross_documents}


class MaskedLM(ObjectiveSettings):
    metrics = ("loss", "masked_loss", "masked_accuracy", "order_loss", "order_accuracy")
    architectures = ("megatron-bert",)

    kind: Literal["masked-lm"]
    mask_share: Share = 0.15
    """Of the tokens, those to predict."""
    longest_span: Count = 3
    """In whole words. A span of n words is 1/n times as likely as one of 1."""
    mask_token_share: Share = 0.8
    """Of the chosen tokens, those that become a mask."""
    random_token_share: Share = 0.1
    """Those that become a random token. The others stay as they are."""
    sentence_order: bool | None = None
    """By default on, if the model has a head for it. RoBERTa has none."""
    short_share: Share = 0.1
    """The share of examples whose length is drawn uniformly."""

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.mask_token_share + self.random_token_share > 1:
            raise ValueError("mask_token_share and random_token_share add up to more than 1")
        return self

    def layout(self, max_length: int, role: str) -> dict[str, Any]:
        least = 1 if self.sentence_order is False else 2
        return {
            "kind": "passages",
            "tokens": max_length - 1 - least,
            "short_share": self.short_share,
            "least_sentences": least,
        }


class WeightedRows(ObjectiveSettings):
    weighted: bool = True
    """Whether a row's loss is multiplied by its weight, if the corpus has that role."""


class _Labelled(WeightedRows):
    metrics = ("loss", "cross_entropy", "accuracy", "precision", "recall", "f1")

    def roles(self, available: set[str]) -> tuple[str, ...]:
        return ("text", "label")


class Classification(_Labelled):
    kind: Literal["classification"]


class NoisyClassification(_Labelled):
    architectures = ("diffusion-transformer",)

    kind: Literal["noisy-classification"]
    noise: Literal["absorbing_state", "uniform"]
    """Whether a corrupted token becomes a mask or a random token."""
    time_steps: Whole = 0
    """The number of discrete times. 0 is continuous time."""
    time_conditioning: bool = False
    """Whether the model is told the noise level."""
    time_smoothing: bool = False
    """Label smoothing by as much as the time, so that pure noise has a uniform target."""


class TextToText(WeightedRows):
    architectures = ("bart", "gpt2", "mt5")

    kind: Literal["text-to-text"]
    source_length: Annotated[int, Field(ge=4)] | None = None
    """With special tokens. By default `max_length`; a smaller `max_length` lowers the recipe's."""
    target_length: Annotated[int, Field(ge=4)] | None = None
    """Likewise. The report counts what is cut."""
    label_smoothing: Share = 0.0
    """As in PyTorch's cross-entropy."""
    tie_encoder_decoder: bool = True
    """When an encoder such as BERT starts both halves: whether they share its weights. The export holds two copies."""

    def roles(self, available: set[str]) -> tuple[str, ...]:
        return ("source", "target") if available & {"source", "target"} else ("text",)

    def lengths(self, max_length: int) -> tuple[int, int]:
        return self.source_length or max_length, self.target_length or max_length

    def layout(self, max_length: int, role: str) -> dict[str, Any]:
        if role == "text":
            return {"kind": "packed", "tokens": max_length}
        source, target = self.lengths(max_length)
        return {"kind": "rows", "tokens": source, "target_tokens": target}


AnyObjective = Annotated[
    Denoising | MaskedLM | Classification | NoisyClassification | TextToText, Field(discriminator="kind")
]
