"""The settings of each objective, and what it needs of the data."""

from typing import Any, ClassVar, Literal

from textkiln.config.base import Positive, Settings, Share


class ObjectiveSettings(Settings):
    """`kind` names the module in `textkiln.objectives`."""

    roles: ClassVar[tuple[str, ...]] = ("text",)
    metrics: ClassVar[tuple[str, ...]] = ("loss",)

    def layout(self, max_length: int) -> dict[str, Any]:
        """How shards are divided into examples: a function of `shards.layouts` and its arguments."""
        return {"kind": "rows"}


class Denoising(ObjectiveSettings):
    metrics = ("loss", "perplexity", "accuracy")

    kind: Literal["denoising"]
    mask_share: Share = 0.3
    """The lengths of all spans add up to this share of the units. Spans overlap, so somewhat less is hidden."""
    mask_unit: Literal["subword", "word"] = "subword"
    mean_span_length: Positive = 3.0
    """Of the Poisson distribution. A span of length 0 inserts a mask."""
    masks_per_span: Literal["one", "none", "each-token"] = "one"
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

    def layout(self, max_length: int) -> dict[str, Any]:
        return {"kind": "blocks", "tokens": max_length - 2, "cross_documents": self.cross_documents}


AnyObjective = Denoising
