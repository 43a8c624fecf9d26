"""Compile every production kernel, and whole programs of a large model, for one architecture and with no GPU."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jblend.backends import programs
from jblend.backends.calls import BLOCKS_AT_ONCE
from jblend.backends.executables import GPU_OPTIONS, jitted, upload
from jblend.backends.runner import COPIED_AT_ONCE
from jblend.backends.sequences import CHANGES_AT_ONCE
from jblend.backends.steps import SAMPLERS
from jblend.config.model import ModelConfig
from jblend.host.files import read_json
from jblend.model.batch import Batch, pad_batch
from jblend.model.loading import abstract_model
from jblend.model.parallel import HEADS, WHOLE, TensorParallel
from jblend.model.pool import POOL_SPECS, Pool
from jblend.model.sharded import model_specs
from jblend.model.weights import LowRank, Model
from jblend.ops import quantizing
from jblend.ops.chunks import KV
from jblend.ops.sampling import DRAW_SETTINGS
from jblend.profiles import even_heads, shipped_profile
from jblend.selectors.features import FEATURE_COUNT
from pallas_kernels import conformance, offline
from pallas_kernels.attention import Kernels
from pallas_kernels.conformance import Case, Inputs
from pallas_kernels.offline import Card, Compiled

Shape: Any = jax.ShapeDtypeStruct
CHANGES = programs.Tables(*np.zeros((2, 3, CHANGES_AT_ONCE), np.int32))
# A line to print, and what is wrong, if anything.
Finding = tuple[str, list[str]]


def check_kernels(card: Card, backend: str, brief: bool) -> Iterator[Finding]:
    """Group size changes no kernel's code, so the shapes take turns at it."""
    shapes = [*itertools.product(("bfloat16", "float16"), (64, 128), (64, 16))]
    if brief:  # these still hold every pair of dtype, head size and page size
        shapes = [shapes[at] for at in (1, 2, 4, 7)]
    shapes += [("float32", 64, 64), ("float32", 128, 64)] if backend == "triton" else []
    for (dtype, head_dim, page_size), group in zip(shapes, itertools.cycle((3, 1, 4, 7))):
        kernels = Kernels.of(backend, dtype, head_dim, card.name)
        given = conformance.inputs(Case(((200, 1000), (1, 70)), group, 2, head_dim, page_size, dtype, hides=True))
        pool = Shape((32, 2, 2**20 // page_size, page_size, head_dim), dtype)  # large enough for 64-bit offsets
        given = given._replace(keys=pool, values=pool, hidden=Shape((32, *pool.shape[2:4]), np.int8))

        def every_op(given: Inputs, kernels: Kernels = kernels) -> list[jax.Array]:
            plain = given._replace(hidden=None)
            probing = conformance.compute(kernels, "attention", given)
            return [probing, *(conformance.compute(kernels, op, plain) for op in conformance.OPS)]

        compiled = offline.compile_for(card, jax.jit(every_op), given)
        yield _kernel_finding(
            f"{dtype}, heads of {head_dim} in groups of {group}, pages of {page_size}", compiled, card, 2
        )


def check_programs(card: Card, backend: str, config_file: Path, depth: int | None = None) -> Iterator[Finding]:
    """The engine's own executables for decoding, recomputing, probing, encoding and placing.

    With `depth`, the model has only so many layers.
    """
    config = ModelConfig.parse(read_json(config_file) | ({"num_hidden_layers": depth} if depth else {}))
    model, pool = _shapes(config, card, backend, WHOLE, 3000)
    keys, width = pool.keys, config.context // 64
    floats, tables = np.zeros(64, np.float32), _tables(config)
    block = Shape((config.layers, 64, config.kv_heads, config.head_dim), "bfloat16")
    blocks, placed = [{"keys": block, "values": block}] * BLOCKS_AT_ONCE, 64 * BLOCKS_AT_ONCE
    alone, shown = pad_batch([], placed, 1, width, 0), np.ones((config.layers, placed), bool)
    layers, features = shipped_profile(config).critical_layers, np.zeros((placed, FEATURE_COUNT), np.float32)
    weights = np.stack([floats, floats]), even_heads(len(layers), config.heads)
    table = Shape((config.layers, FEATURE_COUNT, 2, config.kv_heads, config.head_dim), "bfloat16")
    # The program, its arguments on the device, from the host and static, and the kinds of kernel that it must hold.
    calls: dict[str, tuple[Any, tuple, Any, dict, int]] = {
        "decode, 32 tokens": (programs.decode, (tables,), _step_inputs(32, 32), {"outputs": 64}, 1),
        "step, 2,048 tokens": (programs.step, (tables,), _step_inputs(2048, 64), {}, 1),
        "probe": (programs.probe, (), (pad_batch([], 64, 8, width, 0), *weights), {"layers": layers}, 2),
        # Its shape differs from encode's, since Mosaic neither compiles nor dumps a kernel that it has seen.
        "drift": (programs.drift, (), pad_batch([], 1024, 1, width // 2, 0), {}, 1),
        "encode": (programs.encode, (), pad_batch([], 512, 1, width, 0), {"block": 64}, 1),
        "place": (programs.place, (blocks, None), (alone, shown, None), {}, 0),
        "place, corrected": (programs.place, (blocks, table), (alone, shown, features), {}, 0),
    }
    large = {leaf.size for leaf in jax.tree.leaves((model, keys)) if leaf.ndim > 1}
    for name, (program, resident, host, static, kinds) in calls.items():
        function = jitted(program, host, static)
        compiled = offline.compile_for(card, function, model, pool, *resident, upload(host), options=GPU_OPTIONS)
        line, faults = _kernel_finding(name, compiled, card, kinds)
        outside = [each for each in compiled.launches.splitlines() if each[:1].isdigit()]
        if len(outside) != 1 or "kCommandBuffer" not in outside[0]:
            faults.append(f"it is not one command buffer, but {len(outside)} launches")
        if compiled.memory.alias_size_in_bytes < 2 * keys.size * keys.dtype.itemsize:
            faults.append("the pool is not updated in place")
        faults += [f"it copies the pool or a weight: {each}" for each in copies(compiled.hlo, large)[:3]]
        # A buffer the size of the KV would mean that rotation and scatter were not fused.
        if name == "place" and compiled.memory.temp_size_in_bytes > BLOCKS_AT_ONCE * block.size // 4:
            faults.append("the rotated keys pass through memory")
        launches = len(compiled.launches.splitlines()) - len(outside)
        yield (
            f"{line}\n    {launches} launches, {compiled.memory.temp_size_in_bytes / 2**20:.0f} MiB of temporaries",
            faults,
        )
    extent = Shape((2, config.layers, 1, config.kv_heads, config.head_dim), "float32")
    yield _kernel_finding(
        "8-bit KV", offline.compile_for(card, jax.jit(_eight_bits), KV(block, block), extent), card, 0
    )


def check_options(card: Card, backend: str, config_file: Path) -> Iterator[Finding]:
    """Four of the model's layers, with windows that differ and a bank of adapters; and what decoding adds."""
    config = replace(ModelConfig.parse(read_json(config_file)), layers=4).windowed([512, None] * 2, 4)
    model, pool = _shapes(config, card, backend, WHOLE, 3000)
    bank = {
        kind: LowRank(
            Shape((len(parts), 4, 16, next(iter(parts.values()))[1]), "bfloat16"),
            tuple(Shape((shape[0], 4, 16), "bfloat16") for shape in parts.values()),
        )
        for kind, parts in config.projections.items()
    }
    model = replace(model, layers=tuple(replace(each, bank=bank) for each in model.layers))
    tables = _tables(config)
    counts = tables.token_counts
    hidden, logits = Shape((64, config.hidden), "bfloat16"), Shape((64, config.vocabulary), "float32")
    draws = np.zeros((64, DRAW_SETTINGS.itemsize // 4), np.int32), np.zeros(64, np.int32)
    calls: dict[str, tuple[Any, tuple, Any, dict, int]] = {
        "step with windows and adapters": (programs.step, (model, pool, tables), _step_inputs(128, 64), {}, 1),
        "copy": (programs.copy, (model, pool), np.zeros((COPIED_AT_ONCE, 2), np.int32), {}, 0),
        "update": (programs.update, (tables,), CHANGES, {}, 0),
        "list the best": (programs.list_best, (logits, counts), (*draws, np.array(True)), {}, 0),
    }
    for random, truncates in SAMPLERS:
        kind = {"random": random, "truncates": truncates}
        calls[f"sample, {kind}"] = programs.sample, (model, hidden, counts), draws, kind, 0
    for name, (program, resident, host, static, kinds) in calls.items():
        function = jitted(program, host, static)
        compiled = offline.compile_for(card, function, *resident, upload(host), options=GPU_OPTIONS)
        line, faults = _kernel_finding(name, compiled, card, kinds)
        if " conditional(" in compiled.hlo:
            faults.append("it branches on the device")
        yield line, faults + [f"it copies the pool: {each}" for each in copies(compiled.hlo, {pool.keys.size})[:3]]


def check_split(card: Card, backend: str, config_file: Path, count: int = 4) -> Iterator[Finding]:
    """A whole step over several cards of 80 GiB, with a pool of half a million tokens."""
    config = ModelConfig.parse(read_json(config_file))
    parallel = TensorParallel(jax.sharding.Mesh(offline.devices(card, count), (HEADS,)), config.kv_copies(count))
    model, pool = _shapes(config, card, backend, parallel, 8192)
    host, tables = _step_inputs(2048, 64), _tables(config)
    step = jitted(programs.step, host, {})
    compiled = offline.compile_for(card, step, model, pool, tables, upload(host), options=GPU_OPTIONS)
    line, faults = _kernel_finding(f"{config_file.stem}'s step over {count} cards, 2,048 tokens", compiled, card, 1)
    memory, part = compiled.memory, pool.keys.size // count
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    held -= memory.alias_size_in_bytes
    # XLA may leave each collective behind a second time, as the root of a wrapper that nothing calls.
    called = re.sub(r"(?m)^ *ROOT .*", "", compiled.hlo)
    collectives = Counter(re.findall(r" (all-\w+(?:-all)?|reduce-scatter|collective-\w+)(?:-start)?\(", called))
    if collectives != {"all-reduce": 2 * config.layers}:
        faults.append(f"it should have two all-reduces a layer and nothing else, not {dict(collectives)}")
    if memory.alias_size_in_bytes < 2 * part * pool.keys.dtype.itemsize or copies(compiled.hlo, {part, part * count}):
        faults.append("the pool is copied or gathered")
    if held > 0.75 * 80 * 2**30:  # what JAX takes of a card by default
        faults.append("it does not fit")
    yield f"{line}\n    {held / 2**30:.1f} GiB on each card, {collectives['all-reduce']} all-reduces", faults


def _shapes(config: ModelConfig, card: Card, backend: str, parallel: TensorParallel, pages: int) -> tuple[Model, Pool]:
    """In bfloat16, with pages of 64."""
    kernels, layers = Kernels.of(backend, "bfloat16", config.head_dim, card.name), len(config.groups[0])
    model = replace(abstract_model(config, "bfloat16"), kernels=kernels, unroll=True, parallel=parallel)
    keys = Shape((layers, config.kv_heads, pages, 64, config.head_dim), "bfloat16")
    pool = Pool(keys, keys, Shape((layers, pages, 64), np.int8), config.groups)
    spread = lambda each, spec: Shape(each.shape, each.dtype, sharding=parallel.on(spec))
    return jax.tree.map(spread, (model, pool), (model_specs(model), replace(pool, **POOL_SPECS)))


def _step_inputs(tokens: int, sequences: int) -> tuple[Batch, np.ndarray, programs.Tables]:
    return pad_batch([], tokens, sequences, 0, sequences), np.zeros(sequences, np.int32), CHANGES


def _tables(config: ModelConfig) -> programs.Tables:
    return programs.Tables(Shape((64, config.context // 64), np.int32), Shape((64, config.vocabulary), np.uint16))


def _eight_bits(kv: KV, extent: jax.Array) -> tuple[quantizing.StoredKV, KV]:
    packed = quantizing.quantize(kv, quantizing.widen(extent, kv, jax.numpy.int32(60)), "int8")
    return packed, quantizing.dequantize(packed, "bfloat16")


def copies(hlo: str, sizes: set[int]) -> list[str]:
    """The program's instructions that make a new array of one of these sizes. A scatter writes in place."""
    found = []
    for name, shape, op in re.findall(r"(%\S+) = \w+\[([\d,]+)\]\S* ([\w-]+)\(", hlo[hlo.index("\nENTRY") :]):
        views = op in ("parameter", "bitcast", "get-tuple-element") or "scatter" in name
        if not views and np.prod([int(each) for each in shape.split(",")]) in sizes:
            found.append(f"{name} [{shape}]")
    return found


def _kernel_finding(title: str, compiled: Compiled, card: Card, kinds: int) -> Finding:
    lines, faults = [title], []
    for kernel, registers, shared, spilled, serialized in compiled.kernels:
        lines.append(f"    {kernel}: registers {registers}, KiB shared {[each // 1024 for each in shared]}")
        if spilled:
            faults.append(f"{kernel} spills {spilled} bytes")
        if serialized:
            faults.append(f"{kernel} has its wgmma serialized")
        if max(shared) > card.shared_bytes:
            faults.append(f"{kernel} needs too much shared memory")
    if len(lines) - 1 != kinds:
        faults.append(f"{len(lines) - 1} kinds of kernel were compiled, not {kinds}")
    return "\n".join(lines), faults
