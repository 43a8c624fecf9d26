"""Compile every production kernel, and whole programs of a large model, for one architecture and with no GPU."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jblend.backends import programs
from jblend.backends.calls import GPU_BLOCKS_AT_ONCE
from jblend.backends.executables import GPU_OPTIONS, jitted, upload
from jblend.backends.runner import COPIED_AT_ONCE
from jblend.backends.sequences import CHANGES_AT_ONCE
from jblend.backends.steps import SAMPLERS
from jblend.config.model import ModelConfig
from jblend.diagnostics.gpu.hlo import find_copies
from jblend.diagnostics.gpu.products import PRODUCTS
from jblend.host.files import read_json
from jblend.model.batch import Batch, pad_batch
from jblend.model.loading import abstract_model
from jblend.model.parallel import HEADS, WHOLE, TensorParallel
from jblend.model.pool import POOL_SPECS, Pool
from jblend.model.sharded import model_specs
from jblend.model.traced_hook import TracedHook
from jblend.model.weights import LowRank, Model
from jblend.ops import quantizing
from jblend.ops.chunks import KV
from jblend.ops.placing import RowDetails
from jblend.ops.sampling import SAMPLING_RECORD
from jblend.profiles import even_heads, shipped_profile
from jblend.profiles.correction import MAX_MAP_RANK, Correction
from jblend.selectors.features import FEATURE_COUNT, PLACE_COUNT
from jblend.text.grammar import mask_words
from pallas_kernels import conformance, offline
from pallas_kernels.attention import Kernels
from pallas_kernels.conformance import Case, Inputs
from pallas_kernels.offline import Card, Compiled

Shape: Any = jax.ShapeDtypeStruct
GIB = 2**30
PAGE_SIZE = 64
BLOCK_TOKENS = 64  # in one block of cached KV
MAX_SEQUENCES = 64
ATTENTION_KERNELS = ("paged_attention", "attention_received")
TABLE_CHANGES = programs.Tables(*np.zeros((2, 3, CHANGES_AT_ONCE), np.int32))


class Finding(NamedTuple):
    """The outcome of compiling one program: text to print, and what is wrong with it, if anything."""

    report: str
    faults: list[str]


class Call(NamedTuple):
    """One of the engine's executables, and arguments of the right shapes."""

    program: Callable[..., Any]
    on_device: tuple
    from_host: Any
    static: dict[str, Any]
    num_kernels: int  # how many of `ATTENTION_KERNELS` it must hold


def check_kernels(card: Card, backend: str, picked: Container[int] | None = None) -> Iterator[Finding]:
    """Compile the kernels alone, for each dtype, head size and page size, or for those whose indices are `picked`."""
    shapes = [*itertools.product(("bfloat16", "float16"), (64, 128), (64, 16))]
    if backend == "triton":
        shapes += [("float32", 64, 64), ("float32", 128, 64)]
    shapes += itertools.product(("bfloat16", "float16"), (96, 256), (64, 16))
    if backend == "triton":
        shapes += [("float32", 96, 64), ("float32", 256, 64)]
    # Group size changes no kernel's code, so the shapes take turns at it.
    for index, ((dtype, head_dim, page_size), group) in enumerate(zip(shapes, itertools.cycle((3, 1, 4, 7)))):
        if picked is not None and index not in picked:
            continue
        kernels = Kernels.of(backend, dtype, head_dim, card.name)
        runs = ((200, 1000), (1, 70))
        case = Case(runs, group, kv_heads=2, head_dim=head_dim, page_size=page_size, dtype=dtype, has_probe_mask=True)
        pages = 2**20 // page_size  # enough for 64-bit offsets
        pool = Shape((32, case.kv_heads, pages, page_size, head_dim), dtype)
        probe_mask = Shape((32, pages, page_size), np.int8)
        inputs = conformance.random_inputs(case)._replace(keys=pool, values=pool, probe_mask=probe_mask)

        def every_op(inputs: Inputs, kernels: Kernels = kernels) -> list[jax.Array]:
            unmasked = inputs._replace(probe_mask=None)
            probe = conformance.compute(kernels, "attention", inputs)
            return [probe, *(conformance.compute(kernels, op, unmasked) for op in conformance.OPS)]

        compiled = offline.compile_for(card, jax.jit(every_op), inputs)
        title = f"{dtype}, heads of {head_dim} in groups of {group}, pages of {page_size}"
        yield check_resources(title, compiled, card, num_kernels=2)


def check_products(card: Card, picked: Container[int] | None = None) -> Iterator[Finding]:
    """Compile the products with quantized weights and with experts, or those whose indices are `picked`."""
    kernels = Kernels.of("triton", "bfloat16", 128, card.name)
    for index, product in enumerate(PRODUCTS):
        if picked is not None and index not in picked:
            continue
        compiled = offline.compile_for(card, jax.jit(partial(product.compute, kernels)), *product.random_inputs())
        title = f"{product.rows} rows by {'experts' if product.experts else 'a matrix'} of {product.weights}"
        report, faults = check_resources(title, compiled, card, num_kernels=0)
        yield Finding(report, faults if compiled.kernels else ["no kernel was compiled"])


def check_programs(card: Card, backend: str, config_file: Path, layers: int | None = None) -> Iterator[Finding]:
    """Compile the engine's executables for decoding, recomputing, probing, encoding and placing.

    Each must be one command buffer that updates the pool in place. `layers` overrides the model's number of layers.
    """
    config = read_config(config_file, layers)
    model, pool = abstract_model_and_pool(config, card, backend, WHOLE, pages=3000)
    kv_block = Shape((config.layers, BLOCK_TOKENS, config.kv_heads, config.head_dim), "bfloat16")
    large_sizes = {leaf.size for leaf in jax.tree.leaves((model, pool.keys)) if leaf.ndim > 1}
    for name, call in _main_calls(model, pool, kv_block).items():
        compiled = compile_call(card, call)
        report, faults = check_resources(name, compiled, card, call.num_kernels)
        faults += launch_faults(compiled)
        if compiled.memory.alias_size_in_bytes < 2 * pool.keys.size * pool.keys.dtype.itemsize:
            faults.append("the pool is not updated in place")
        faults += [f"it copies the pool or a weight: {copy}" for copy in find_copies(compiled.hlo, large_sizes)[:3]]
        # A buffer the size of the KV would mean that rotation and scatter were not fused.
        temporary_bytes = compiled.memory.temp_size_in_bytes
        if name == "place" and temporary_bytes > GPU_BLOCKS_AT_ONCE * kv_block.size // 4:
            faults.append("the rotated keys pass through memory")
        launches = len(compiled.launches.splitlines()) - 1
        yield Finding(f"{report}\n    {launches} launches, {temporary_bytes / 2**20:.0f} MiB of temporaries", faults)

    extent = Shape((2, config.layers, 1, config.kv_heads, config.head_dim), "float32")
    compiled = offline.compile_for(card, jax.jit(_quantize_and_back), KV(kv_block, kv_block), extent)
    yield check_resources("8-bit KV", compiled, card, num_kernels=0)


def _main_calls(model: Model, pool: Pool, kv_block: Any) -> dict[str, Call]:
    """Return the calls that `check_programs` compiles, by title."""
    config = model.config
    width = config.context // PAGE_SIZE
    tables = _abstract_tables(config)

    critical_layers = shipped_profile(config).critical_layers
    probe_batch = pad_batch([], tokens=64, sequences=8, width=width, outputs=0)
    probe_inputs = (probe_batch, np.zeros((2, 64), np.float32), even_heads(len(critical_layers), config.heads))
    # Its shape differs from encode's, since Mosaic neither compiles nor dumps a kernel that it has seen.
    drift_batch = pad_batch([], tokens=1024, sequences=1, width=width // 2, outputs=0)
    encode_batch = pad_batch([], tokens=512, sequences=1, width=width, outputs=0)

    blocks = [{"keys": kv_block, "values": kv_block}] * GPU_BLOCKS_AT_ONCE
    placed_tokens = BLOCK_TOKENS * GPU_BLOCKS_AT_ONCE
    place_batch = pad_batch([], tokens=placed_tokens, sequences=1, width=width, outputs=0)
    digest = np.ones((config.layers, placed_tokens), bool)
    features = np.zeros((placed_tokens, FEATURE_COUNT), np.float32)
    details = RowDetails(place_batch.ids, place_batch.ids, (features,))
    weights = Shape((config.layers, FEATURE_COUNT, 2, config.kv_heads, config.head_dim), "bfloat16")
    kv_map = Shape((config.layers, PLACE_COUNT, MAX_MAP_RANK, *weights.shape[2:]), "bfloat16")
    correction = (TracedHook.of(Correction(weights, down=kv_map, up=kv_map)),)
    return {
        "decode, 32 tokens": Call(programs.decode, (model, pool, tables), _step_inputs(32, 32), {"outputs": 64}, 1),
        "step, 2,048 tokens": Call(programs.step, (model, pool, tables), _step_inputs(2048, 64), {}, num_kernels=1),
        "probe": Call(programs.probe, (model, pool), probe_inputs, {"layers": critical_layers}, num_kernels=2),
        "drift": Call(programs.drift, (model, pool), drift_batch, {}, num_kernels=1),
        "encode": Call(programs.encode, (model, pool), encode_batch, {"block": BLOCK_TOKENS}, num_kernels=1),
        "place": Call(programs.place, (model, pool, blocks, ()), (place_batch, digest, None), {}, num_kernels=0),
        "place, corrected": Call(
            programs.place, (model, pool, blocks, correction), (place_batch, digest, details), {}, num_kernels=0
        ),
    }


def check_options(card: Card, backend: str, config_file: Path) -> Iterator[Finding]:
    """Compile a step of four layers with mixed windows and LoRA adapters, and the small executables of decoding.

    None may branch on the device or copy the pool.
    """
    config = replace(ModelConfig.parse(read_json(config_file)), layers=4).windowed([512, None] * 2, 4)
    model, pool = abstract_model_and_pool(config, card, backend, WHOLE, pages=3000)
    bank = _abstract_bank(config, adapters=4, rank=16)
    model = replace(model, layers=tuple(replace(layer, bank=bank) for layer in model.layers))
    tables = _abstract_tables(config)
    hidden = Shape((MAX_SEQUENCES, config.hidden), "bfloat16")
    logits = Shape((MAX_SEQUENCES, config.vocabulary), "float32")
    sampling = (np.zeros((MAX_SEQUENCES, SAMPLING_RECORD.itemsize // 4), np.int32), np.zeros(MAX_SEQUENCES, np.int32))
    batch, *others = _step_inputs(192, 64)
    keeps_cached = np.zeros((config.layers, len(batch.ids)), bool)
    batch = replace(batch, keeps_cached=keeps_cached, attention_exponents=np.ones(64, np.float32))
    calls = {
        "step with windows and adapters": Call(programs.step, (model, pool, tables), _step_inputs(128, 64), {}, 1),
        "step with layers' sets and an exponent": Call(programs.step, (model, pool, tables), (batch, *others), {}, 1),
        "copy": Call(programs.copy, (model, pool), np.zeros((COPIED_AT_ONCE, 2), np.int32), {}, num_kernels=0),
        "update": Call(programs.update, (tables,), TABLE_CHANGES, {}, num_kernels=0),
        "list the best": Call(programs.top_tokens, (logits, tables.token_counts), (*sampling, np.array(True)), {}, 0),
    }
    masks = Shape((MAX_SEQUENCES, mask_words(config.vocabulary)), "uint32")
    sampler_arrays = (model, hidden, tables.token_counts, masks)
    for random, truncates in SAMPLERS:
        static = {"random": random, "truncates": truncates}
        calls[f"sample, {static}"] = Call(programs.sample, sampler_arrays, sampling, static, 0)
    for name, call in calls.items():
        compiled = compile_call(card, call)
        report, faults = check_resources(name, compiled, card, call.num_kernels)
        if " conditional(" in compiled.hlo:
            faults.append("it branches on the device")
        faults += [f"it copies the pool: {copy}" for copy in find_copies(compiled.hlo, {pool.keys.size})[:3]]
        yield Finding(report, faults)


def check_tensor_parallel(card: Card, backend: str, config_file: Path, cards: int = 4) -> Iterator[Finding]:
    """Compile a whole step over several cards of 80 GiB, with a pool of half a million tokens."""
    config = ModelConfig.parse(read_json(config_file))
    parallel = TensorParallel(jax.sharding.Mesh(offline.fake_devices(card, cards), (HEADS,)), config.kv_copies(cards))
    model, pool = abstract_model_and_pool(config, card, backend, parallel, pages=8192)
    call = Call(programs.step, (model, pool, _abstract_tables(config)), _step_inputs(2048, 64), {}, num_kernels=1)
    compiled = compile_call(card, call)
    title = f"{config_file.stem}'s step over {cards} cards, 2,048 tokens"
    report, faults = check_resources(title, compiled, card, call.num_kernels)

    # XLA may leave each collective behind a second time, as the root of a wrapper that nothing calls.
    called_hlo = re.sub(r"(?m)^ *ROOT .*", "", compiled.hlo)
    collectives = Counter(re.findall(r" (all-\w+(?:-all)?|reduce-scatter|collective-\w+)(?:-start)?\(", called_hlo))
    if collectives != {"all-reduce": 2 * config.layers}:
        faults.append(f"it should have two all-reduces a layer and nothing else, not {dict(collectives)}")
    memory = compiled.memory
    shard_size = pool.keys.size // cards
    in_place = memory.alias_size_in_bytes >= 2 * shard_size * pool.keys.dtype.itemsize
    if not in_place or find_copies(compiled.hlo, {shard_size, shard_size * cards}):
        faults.append("the pool is copied or gathered")
    card_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    card_bytes -= memory.alias_size_in_bytes
    if card_bytes > 0.75 * 80 * GIB:  # what JAX takes of a card by default
        faults.append("it does not fit")
    report += f"\n    {card_bytes / GIB:.1f} GiB on each card, {collectives['all-reduce']} all-reduces"
    yield Finding(report, faults)


def read_config(config_file: Path, layers: int | None = None) -> ModelConfig:
    """Read a config.json, and with `layers` keep only so many of the model's first layers."""
    raw = read_json(config_file)
    if layers is not None:
        text_model = raw.get("text_config", raw)  # a multimodal checkpoint nests it
        text_model["num_hidden_layers"] = layers
        for name in ("layer_types", "no_rope_layers"):  # these have an entry for each layer
            if text_model.get(name):
                text_model[name] = text_model[name][:layers]
    return ModelConfig.parse(raw)


def launch_faults(compiled: Compiled) -> list[str]:
    """Return a fault unless the program is one command buffer, which a card replays as a CUDA graph."""
    top_level = [line for line in compiled.launches.splitlines() if line[:1].isdigit()]
    if len(top_level) != 1 or "kCommandBuffer" not in top_level[0]:
        return [f"it is not one command buffer, but {len(top_level)} launches"]
    return []


def compile_call(card: Card, call: Call, every_kernel: bool = False) -> Compiled:
    """Compile one executable as the engine would on a GPU."""
    function = jitted(call.program, call.from_host, call.static)
    arguments = (*call.on_device, upload(call.from_host))
    return offline.compile_for(card, function, *arguments, options=GPU_OPTIONS, every_kernel=every_kernel)


def check_resources(title: str, compiled: Compiled, card: Card, num_kernels: int) -> Finding:
    """Report each kernel's registers and shared memory. A spill, a serialized wgmma or a missing kernel is a fault."""
    lines = [title]
    faults = []
    for kernel, registers, shared_bytes, spilled_bytes, serialized in compiled.kernels:
        lines.append(f"    {kernel}: registers {registers}, KiB shared {[size // 1024 for size in shared_bytes]}")
        if spilled_bytes:
            faults.append(f"{kernel} spills {spilled_bytes} bytes")
        if serialized:
            faults.append(f"{kernel} has its wgmma serialized")
        if max(shared_bytes, default=0) > card.shared_bytes:
            faults.append(f"{kernel} needs too much shared memory")
    found = sum(resources.kernel in ATTENTION_KERNELS for resources in compiled.kernels)
    if found != num_kernels:
        faults.append(f"{found} kinds of attention kernel were compiled, not {num_kernels}")
    return Finding("\n".join(lines), faults)


def abstract_model_and_pool(
    config: ModelConfig, card: Card, backend: str, parallel: TensorParallel, pages: int
) -> tuple[Model, Pool]:
    """Return a bfloat16 model and its pool as sharded shapes, which take no memory."""
    kernels = Kernels.of(backend, "bfloat16", config.head_dim, card.name)
    model = replace(abstract_model(config, "bfloat16"), kernels=kernels, unroll=True, parallel=parallel)
    layers = len(config.groups[0])
    keys = Shape((layers, config.kv_heads, pages, PAGE_SIZE, config.head_dim), "bfloat16")
    pool = Pool(keys, keys, Shape((layers, pages, PAGE_SIZE), np.int8), config.groups)

    def shard(spec: Any, arrays: Any) -> Any:  # a quantized matrix is several arrays under one spec
        return jax.tree.map(lambda leaf: Shape(leaf.shape, leaf.dtype, sharding=parallel.on(spec)), arrays)

    return jax.tree.map(shard, (model_specs(model), replace(pool, **POOL_SPECS)), (model, pool))


def _abstract_bank(config: ModelConfig, adapters: int, rank: int) -> dict[str, LowRank]:
    """Return the shapes of one layer's LoRA matrices."""
    bank = {}
    for projection, parts in config.projections.items():
        _, inputs = next(iter(parts.values()))
        down = Shape((len(parts), adapters, rank, inputs), "bfloat16")
        ups = tuple(Shape((outputs, adapters, rank), "bfloat16") for outputs, _ in parts.values())
        bank[projection] = LowRank(down, ups)
    return bank


def _abstract_tables(config: ModelConfig) -> programs.Tables:
    page_tables = Shape((MAX_SEQUENCES, config.context // PAGE_SIZE), np.int32)
    return programs.Tables(page_tables, Shape((MAX_SEQUENCES, config.vocabulary), np.uint16))


def _step_inputs(tokens: int, sequences: int) -> tuple[Batch, np.ndarray, programs.Tables]:
    """Return what the host uploads for a step: an empty batch, its sequence slots, and the changes to the tables."""
    batch = pad_batch([], tokens=tokens, sequences=sequences, width=0, outputs=sequences)
    return batch, np.zeros(sequences, np.int32), TABLE_CHANGES


def _quantize_and_back(kv: KV, extent: jax.Array) -> tuple[quantizing.StoredKV, KV]:
    quantized = quantizing.quantize(kv, quantizing.extend_key_range(extent, kv, jax.numpy.int32(60)), "int8")
    return quantized, quantizing.dequantize(quantized, "bfloat16")
