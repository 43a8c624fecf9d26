"""Run an op on each device's part of the model, as if that were a smaller model."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import jax
from jax import P

from jblend.model.parallel import along
from jblend.model.pool import POOL_SPECS
from jblend.model.weights import BY_OUTPUTS, LowRank, Model, assemble

Op = TypeVar("Op", bound=Callable[..., Any])
POOL = "pool"  # in `returns`, where the op gives one back


def sharded(returns: Any, **specs: Any) -> Callable[[Op], Op]:
    """For an op that starts with `model` and `pool`. Other arguments are whole on each device, unless in `specs`."""

    def wrap(op: Op) -> Op:
        @wraps(op)
        def on_each_device(model: Model, pool: Any, *others: Any, **named: Any) -> Any:
            if model.parallel.mesh is None:
                return op(model, pool, *others, **named)
            given = inspect.signature(op).bind(model, pool, *others, **named).arguments
            wanted = specs | {"model": model_specs(model), "pool": replace(pool, **POOL_SPECS), "batch": P()}
            parts = {name: given[name] for name in wanted if given.get(name) is not None}

            def local(parts: dict[str, Any]) -> Any:
                return op(
                    **given | parts | {"model": replace(parts["model"], config=model.parallel.local(model.config))}
                )

            return jax.shard_map(
                local,
                mesh=model.parallel.mesh,
                in_specs=({name: wanted[name] for name in parts},),
                out_specs=jax.tree.map(lambda each: wanted[POOL] if each is POOL else each, returns),
                check_vma=False,  # kernels do not say how their results vary
            )(parts)

        return cast(Op, on_each_device)

    return wrap


def model_specs(model: Model) -> Model:
    """The model, with a partition spec in place of each array."""
    specs = assemble(model.config, lambda weight: weight.spec)
    bank = {kind: bank_specs(kind, len(each.up)) for kind, each in model.layers[0].bank.items()}
    layers = tuple(replace(each, bank=bank) for each in specs.layers)
    return replace(model, embedding=specs.embedding, layers=layers, norm=specs.norm, head=specs.head)


def bank_specs(kind: str, parts: int) -> LowRank:
    """An adapter's share of a sum joins that of its matrix, so it needs no all-reduce of its own."""
    down, up = (P(), along(0)) if kind in BY_OUTPUTS else (along(3), P())
    return LowRank(cast(Any, down), cast(Any, (up,) * parts))
