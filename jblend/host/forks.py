"""Refuse to work in a forked child. It has none of its parent's threads, and would wait for them for ever."""

import os

from jblend.errors import JblendError

_device_owner: int | None = None  # the process that first loaded a model


def require_same_process(owner: int) -> None:
    """Raise unless this is the process whose id is `owner`."""
    if os.getpid() != owner:
        raise JblendError(
            "this process was forked after a model was loaded, and JAX does not survive a fork; start it with "
            'multiprocessing.get_context("spawn"), or fork before loading'
        )


def claim_device() -> None:
    """Note that this process uses JAX, and raise if the one that it was forked from did."""
    global _device_owner
    _device_owner = _device_owner or os.getpid()
    require_same_process(_device_owner)
