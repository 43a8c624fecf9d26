"""Give derivatives to kernels that JAX cannot see into."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# Takes the constants and then the inputs, and returns a sequence of arrays that is linear in the inputs.
LinearFunction = Callable[..., Sequence[Array]]


def call_differentiably(native: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> Any:
    """Call `native`, or `reference` if JAX is taking a derivative, which it cannot do through C++."""
    leaves, tree = jax.tree.flatten(arguments)
    function = jax.custom_jvp(lambda *leaves: native(*jax.tree.unflatten(tree, leaves)))
    function.defjvp(partial(jax.jvp, lambda *leaves: reference(*jax.tree.unflatten(tree, leaves))))
    return function(*leaves)


def call_linear(
    function: LinearFunction, transposed: LinearFunction, constants: Sequence[Any], inputs: Sequence[Any]
) -> Sequence[Array]:
    """Return `function(*constants, *inputs)`, for which a gradient calls `transposed(*constants, *cotangents)`.

    A `custom_jvp` rule computes its tangents with this, and so serves both forward and reverse mode.
    `jax.custom_vjp` would refuse forward mode, and JAX's own `linear_call` refuses `vmap`.
    Neither function may close over a traced value.
    """
    arrays = map(jnp.asarray, [*constants, *inputs])
    return _linear.bind(*arrays, function=function, transposed=transposed, constant_count=len(constants))


def _run(*arrays: Any, function: LinearFunction, **_: Any) -> list[Array]:
    return list(function(*map(jnp.asarray, arrays)))


def _output_shapes(*arrays: ShapedArray, function: LinearFunction, **_: Any) -> list[ShapedArray]:
    outputs = jax.eval_shape(function, *(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays))
    return [ShapedArray(output.shape, output.dtype) for output in outputs]


def _differentiate(arrays: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> tuple[Any, Any]:
    """Differentiate through the function itself. Only a second derivative comes here."""
    return jax.jvp(partial(_run, **parameters), list(arrays), [ad.instantiate_zeros(each) for each in tangents])


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, function: LinearFunction, transposed: LinearFunction, constant_count: int
) -> list[Array | None]:
    cotangents = [ad.instantiate_zeros(each) for each in cotangents]
    gradients = call_linear(transposed, function, arrays[:constant_count], cotangents)
    is_wanted = map(ad.is_undefined_primal, arrays[constant_count:])
    wanted = [gradient if is_it else None for gradient, is_it in zip(gradients, is_wanted, strict=True)]
    return [None] * constant_count + wanted


def _map(
    arrays: Sequence[Any],
    axes: Sequence[int | None],
    function: LinearFunction,
    transposed: LinearFunction,
    constant_count: int,
) -> tuple[Sequence[Array], list[int]]:
    """Map both functions over a batch, which all inputs and outputs get as their first axis."""
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    inputs = [
        batching.bdim_at_front(array, axis, size)
        for array, axis in zip(arrays[constant_count:], axes[constant_count:], strict=True)
    ]

    def mapped(each: LinearFunction) -> LinearFunction:
        def call(*arrays: Any) -> Sequence[Array]:
            return jax.vmap(each, (*axes[:constant_count], *[0] * (len(arrays) - constant_count)))(*arrays)

        return call

    outputs = call_linear(mapped(function), mapped(transposed), arrays[:constant_count], inputs)
    return outputs, [0] * len(outputs)


_linear = Primitive("jblend_linear")
_linear.multiple_results = True
_linear.def_impl(_run)
_linear.def_abstract_eval(_output_shapes)
mlir.register_lowering(_linear, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_linear] = _differentiate
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _map
