"""Check a learned encoder's fields, and tie it to the weights that it was trained for."""

from functools import partial
from typing import Any, TypeVar

import numpy as np

from jblend import errors
from jblend.errors import JblendError
from jblend.hooks import Encoder

AnyEncoder = TypeVar("AnyEncoder", bound=Encoder)


def checked_array(name: str, value: Any, *axes: str) -> np.ndarray:
    """Return a read-only copy in float32, so that equal numbers always make the same chunk keys."""
    expected = f"an array of shape [{', '.join(axes)}]"
    try:
        array = np.array(value, np.float32)
    except (TypeError, ValueError):
        raise errors.invalid_value(name, expected, value) from None
    if array.ndim != len(axes):
        raise JblendError(f"{name} must be {expected}, not {list(array.shape)}")
    if not np.isfinite(array).all():
        raise JblendError(f"{name} holds numbers that are not finite")
    array.flags.writeable = False
    return array


def require_weights_hash(value: Any) -> None:
    if not isinstance(value, bytes | None):
        raise errors.invalid_value("weights_hash", "bytes or None", value)


def tied_to_weights(encoder: AnyEncoder, weights_hash: bytes) -> AnyEncoder:
    """Return a copy whose `trained_for` gives this hash, so that an engine with other weights refuses it."""
    if "weights_hash" in vars(encoder):
        encoder = encoder._with_arrays({"weights_hash": weights_hash})
    if encoder.trained_for() == weights_hash:
        return encoder
    return encoder._with_arrays({"trained_for": partial(bytes, weights_hash)})  # a user's class need not have a field
