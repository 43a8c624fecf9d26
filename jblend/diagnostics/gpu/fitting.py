"""Compile the executables that an engine would run for a model on one card, and add up their memory. Needs no GPU."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np

from jblend import errors
from jblend.backends import programs
from jblend.backends.bank import AdapterBank
from jblend.backends.device import DeviceBackend
from jblend.backends.executables import Executables
from jblend.backends.runner import Runner
from jblend.config.limits import Limits
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.config.sizing import USUAL_CONTEXT, choose_limits
from jblend.diagnostics.gpu import compiling, hlo
from jblend.diagnostics.gpu.compiling import GIB, Call, Finding, Shape
from jblend.errors import JblendError
from jblend.messages.plan import StepOptions
from jblend.model.parallel import WHOLE
from jblend.model.weights import Model
from jblend.profiles import shipped_profile
from pallas_kernels.choice import misfit
from pallas_kernels.offline import Card

# How many kinds of attention kernel each program must hold.
NUM_KERNELS = {programs.step: 1, programs.decode: 1, programs.encode: 1, programs.probe: 2, programs.peak: 2}


def check_model(
    card: Card, backend: str, config: ModelConfig, memory_fraction: float, only: Sequence[str] = ()
) -> Iterator[Finding]:
    """Compile the largest bucket of each program, at the sizes that a bfloat16 engine would choose on this card.

    The last finding says whether the weights, the pool, a full chunk cache and the hungriest program fit together
    in `memory_fraction` of the card, which is what JAX takes of it. `only` names the programs to compile, if not all.
    """
    reason = misfit(backend, "bfloat16", config.head_dim, compiling.PAGE_SIZE)
    if reason:
        raise JblendError(f"{backend} attention cannot run: {reason}")
    available = int(memory_fraction * card.memory_bytes)
    model, _ = compiling.abstract_model_and_pool(config, card, backend, WHOLE, pages=1)
    weight_bytes = _bytes_of(model)
    if weight_bytes > available:
        yield Finding(f"{weight_bytes / GIB:.1f} GiB of weights, in {available / GIB:.1f} GiB", ["it does not fit"])
        return
    limits = choose_limits(config, model.dtype.itemsize, available - weight_bytes, Settings(), 0, 0)
    _, pool = compiling.abstract_model_and_pool(config, card, backend, WHOLE, limits.pages + limits.scratch_pages)
    recorder = _Recorder()
    device = DeviceBackend(Runner(AdapterBank(model, 0, 0, recorder), limits, recorder, pool), (), (), None)

    most_temporary_bytes = 0
    calls = recorder.largest_calls(_warmup_calls(device))
    errors.require_known("program", only, {call.program.__name__ for call in calls.values()})
    for title, call in calls.items():
        if only and call.program.__name__ not in only:
            continue
        compiled = compiling.compile_call(card, call, every_kernel=True)
        report, faults = compiling.check_resources(title, compiled, card, call.num_kernels)
        if call.program in NUM_KERNELS:  # it runs the layers
            faults += compiling.launch_faults(compiled)
        faults += [f"it copies the pool: {copy}" for copy in hlo.find_copies(compiled.hlo, {pool.keys.size})[:3]]
        copies = hlo.find_weight_copies(compiled.hlo, _matrix_shapes(call, model))
        faults += [f"it copies or widens a weight: {copy}" for copy in copies[:3]]
        memory = compiled.memory
        temporary_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        most_temporary_bytes = max(most_temporary_bytes, temporary_bytes)
        yield Finding(f"{report}\n    {temporary_bytes / 2**20:,.0f} MiB of temporaries and results", faults)

    uses = {
        "weights": weight_bytes,
        "pool and tables": _bytes_of((pool, device.steps.sequences.device_tables)),
        "chunk cache": limits.chunk_cache_bytes,
        "temporaries": most_temporary_bytes,
    }
    yield _check_memory(card, available, uses, limits)


def _check_memory(card: Card, available: int, uses: dict[str, int], limits: Limits) -> Finding:
    """Report the bytes of each use beside the `available` ones. A pool too small for a usual prompt is a fault too."""
    total = sum(uses.values())
    pool_tokens = limits.slots_in(limits.pages)
    lines = [f"{total / GIB:.1f} GiB of the {available / GIB:.1f} that JAX takes of {card.name}"]
    lines += [f"{use}: {nbytes / GIB:.2f} GiB" for use, nbytes in uses.items()]
    lines.append(f"the pool holds {pool_tokens:,} tokens in all layers, and a step {limits.max_batched_tokens:,}")
    faults = []
    if total > available:
        faults.append("it does not fit")
    if pool_tokens < min(limits.context, USUAL_CONTEXT):
        faults.append(f"the pool is too small for a prompt of {USUAL_CONTEXT:,} tokens; try a larger memory fraction")
    return Finding("\n    ".join(lines), faults)


def _warmup_calls(device: DeviceBackend) -> list[Callable[[], object]]:
    """Return calls on padding alone for steps, sampling, and the work on documents."""
    runner = device.runner
    config = runner.model.config
    bucketing = runner.bucketing
    probed_layers = shipped_profile(config).critical_layers
    kv_block = Shape((config.layers, bucketing.block, config.kv_heads, config.head_dim), runner.model.dtype)
    return [
        *device.steps.warmup_calls(runner.limits.max_batched_tokens, StepOptions()),
        partial(runner.encode, [], min_bucket=bucketing.encodes.sizes[-1]),
        partial(runner.place, [{"keys": kv_block, "values": kv_block}], device.chunks.rows_of(()), np.zeros(0, int)),
        partial(runner.probe, [], np.zeros((2, 0)), probed_layers, min_bucket=bucketing.probes.sizes[-1]),
        partial(runner.digest, [], min_bucket=bucketing.passes.sizes[-1]),
    ]


def _matrix_shapes(call: Call, model: Model) -> set[tuple[int, ...]]:
    """Return the shapes of the matrices that a program multiplies by. Smaller arrays, such as scales, do not count."""
    weights = (model.embedding, model.lm_head) if call.program is programs.sample else model.layers
    smallest = model.config.hidden * model.config.head_dim
    return {leaf.shape for leaf in jax.tree.leaves(weights) if leaf.size >= smallest}


def _bytes_of(shapes: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


class _Recorded(Exception):
    """Ends a call once `_Recorder` has noted its executable."""


class _Recorder(Executables):
    """Notes the executables that the back end asks for, and compiles and runs none."""

    def __init__(self) -> None:
        super().__init__(persistent=False)
        self._by_size: dict[Hashable, dict[int, Call]] = {}

    def get(self, program: Callable[..., Any], size: int, resident: tuple, host: Any, **static: Any) -> NoReturn:
        call = Call(program, resident, host, static, NUM_KERNELS.get(program, 0))
        self._by_size.setdefault((program, *static.items()), {})[size] = call
        raise _Recorded

    def largest_calls(self, launches: list[Callable[[], object]]) -> dict[str, Call]:
        """Make each launch, and return the largest bucket of each executable that they asked for, by title."""
        for launch in launches:
            with suppress(_Recorded):
                launch()
        calls = {}
        for by_size in self._by_size.values():
            size = max(by_size)
            call = by_size[size]
            flags = [name for name, value in call.static.items() if value is True]
            calls[", ".join([call.program.__name__, *flags, f"{size:,} rows"])] = call
        return calls
