"""Run an op on each device's part of the model, as if that were a smaller model."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

import jax
from jax import P

from jblend.model.parallel import split_on_axis
from jblend.model.pool import POOL_SPECS
from jblend.model.weights import COLUMN_PARALLEL, LowRank, Model, assemble

Op = TypeVar("Op", bound=Callable[..., Any])
POOL = "pool"  # in `returns`, stands for the partition specs of a pool


def sharded(returns: Any, **argument_specs: Any) -> Callable[[Op], Op]:
    """Decorate an op whose first arguments are `model` and `pool`, to run under `jax.shard_map` on several devices.

    `returns` has the partition specs of its results. Other arguments are replicated, unless in `argument_specs`.
    There, a function makes an argument's specs from the model and that argument.
    """

    def decorate(op: Op) -> Op:
        @wraps(op)
        @jax.enable_x64(False)  # the kernels index with 32 bits, whatever the caller's program has set
        def sharded_op(model: Model, pool: Any, *args: Any, **kwargs: Any) -> Any:
            if model.parallel.mesh is None:
                return op(model, pool, *args, **kwargs)
            arguments = inspect.signature(op).bind(model, pool, *args, **kwargs).arguments
            specs: dict[str, Any] = {"model": model_specs(model), "pool": replace(pool, **POOL_SPECS), "batch": P()}
            specs |= argument_specs
            to_split = {name: arguments[name] for name in specs if arguments.get(name) is not None}

            in_specs = {
                name: specs[name](model, value) if callable(specs[name]) else specs[name]
                for name, value in to_split.items()
            }

            def on_one_device(shards: dict[str, Any]) -> Any:
                smaller_model = replace(shards["model"], config=model.parallel.per_device_config(model.config))
                return op(**(arguments | shards | {"model": smaller_model}))

            return jax.shard_map(
                on_one_device,
                mesh=model.parallel.mesh,
                in_specs=(in_specs,),
                out_specs=jax.tree.map(lambda spec: specs["pool"] if spec is POOL else spec, returns),
                check_vma=False,  # kernels do not say how their results vary
            )(to_split)

        return cast(Op, sharded_op)

    return decorate


def model_specs(model: Model) -> Model:
    """Return the model with a partition spec in place of each array."""
    specs = assemble(model.config, lambda weight: weight.partition_spec)
    layers = tuple(
        replace(layer_specs, bank={name: lora_specs(name, len(lora.up)) for name, lora in layer.bank.items()})
        for layer_specs, layer in zip(specs.layers, model.layers, strict=False)  # placing passes no layers
    )
    lm_head = None if model.lm_head is None else specs.embedding  # a checkpoint may have one against its config
    return replace(model, embedding=specs.embedding, layers=layers, norm=specs.norm, lm_head=lm_head)


def lora_specs(projection: str, parts: int) -> Any:
    """Return a `LowRank` of partition specs. An adapter is split like its matrix, and so shares its all-reduce."""
    if projection in COLUMN_PARALLEL:
        return LowRank(down=cast(Any, P()), up=(cast(Any, split_on_axis(0)),) * parts)
    return LowRank(down=cast(Any, split_on_axis(3)), up=(cast(Any, P()),) * parts)
