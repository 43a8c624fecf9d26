"""A reuse method: an encoder, a transform and a selector."""

from dataclasses import dataclass, field
from typing import Any

from jblend import errors
from jblend.errors import JblendError
from jblend.hooks.encoder import Encoder
from jblend.hooks.transform import Transform
from jblend.selectors import FullPrefill, Random, Selector
from jblend.selectors.named import DEFAULT_SELECTOR

NO_RECOMPUTE = Random(0.0)


@dataclass(frozen=True, eq=False)
class Method:
    """A way to reuse KV, in up to three parts. It goes wherever a selector does, and so does any one part alone.

    Args:
        selector: Which tokens are recomputed. By default, none.
        encoder: How each chunk's KV is made. By default, as the engine's settings say.
        transform: An edit of that KV as it is placed. It follows the correction of `selectors.Calibrated`.

    Example:
        engine.generate(prompt, selector=Method(selectors.QCFuse(0.15), transform=ScaleKeys(0.9)))
    """

    selector: Selector = NO_RECOMPUTE
    encoder: Encoder | None = field(default=None, kw_only=True)
    transform: Transform | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.selector, Selector):
            raise errors.invalid_value("the selector", "a Selector, such as selectors.QCFuse(0.15)", self.selector)
        errors.require_finite("ratio", self.selector.ratio)  # a subclass may have replaced __post_init__
        if not isinstance(self.encoder, Encoder | None):
            raise errors.invalid_value("the encoder", "an instance of an Encoder", self.encoder)
        if not isinstance(self.transform, Transform | None):
            raise errors.invalid_value("the transform", "an instance of a Transform", self.transform)
        if self.transform and type(self.transform).apply is Transform.apply:
            raise JblendError(f"the transform {type(self.transform).__name__} must define apply(keys, values, place)")
        if isinstance(self.selector, FullPrefill) and (self.encoder or self.transform):
            raise JblendError("full prefill reuses no KV, so it takes no encoder and no transform")


AnyMethod = Selector | Encoder | Transform | Method


def as_method(given: Any) -> Method:
    """Return what a caller gave as `selector` as a whole method. One object may be both encoder and transform."""
    if isinstance(given, Method):
        return given
    if not isinstance(given, Encoder | Transform):
        return Method(DEFAULT_SELECTOR if given is None else given)
    return Method(
        given if isinstance(given, Selector) else NO_RECOMPUTE,
        encoder=given if isinstance(given, Encoder) else None,
        transform=given if isinstance(given, Transform) else None,
    )
