"""Load a model, and put an engine's parts together."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random, SystemRandom
from typing import TYPE_CHECKING, NamedTuple

from jblend import errors
from jblend.config.model import ModelConfig
from jblend.config.settings import Settings
from jblend.config.sizing import choose_limits
from jblend.engine.answer_forms import AnswerForms
from jblend.engine.corpus import Corpus
from jblend.engine.input_processor import InputProcessor
from jblend.errors import JblendError
from jblend.host.clock import WallClock
from jblend.profiles import EncodingAdapter, Profile, load_profile, shipped_profile
from jblend.scheduler.loop import Loop
from jblend.store.keys import model_key
from jblend.text.preamble import REPEAT, preamble_ids
from jblend.text.prompt import TokenIds

if TYPE_CHECKING:
    from jblend.backends.runner import Runner
    from jblend.model.weights import Model
    from jblend.store.folder import Folder

log = logging.getLogger(__name__)

# How many seconds a request waits for a stored chunk before it encodes the chunk instead.
CPU_STORE_DEADLINE = 10
GPU_STORE_DEADLINE = 2


class EngineParts(NamedTuple):
    """What an `Engine` is made of. A simulated engine has no runner and no weights."""

    input_processor: InputProcessor
    loop: Loop
    runner: "Runner | None" = None
    weights_hash: bytes = b""


class EngineInfo(NamedTuple):
    """What an engine has loaded. Its config, limits, tokenizer and profile are on its `InputProcessor`."""

    model: "Model"  # as `ops.load` returns one
    weights_hash: bytes
    description: str  # one line: layers, dtype, device, kernels and pages


def start(
    model: str | os.PathLike[str],
    settings: Settings,
    preambles: Sequence[str | Sequence[int] | None],
    emulate_gpu: bool,
) -> EngineParts:
    """Load the model and allocate its KV pool. `Engine.from_settings` describes the arguments."""
    # These load jax, which `import jblend` must not.
    from jax.numpy import finfo

    from jblend.backends.bank import AdapterBank
    from jblend.backends.device import DeviceBackend
    from jblend.backends.executables import Executables
    from jblend.backends.runner import Runner
    from jblend.engine.adapters import Adapters
    from jblend.model.checkpoint import Checkpoint
    from jblend.model.loading import free_memory, materialize, on_cpu

    # What is quick to check goes before the weights, which take their time.
    folder = _open_store(settings)
    cache_dtype = folder.dtype if folder else settings.store_dtype
    checkpoint = Checkpoint.open(model, settings.max_model_len, settings.revision)
    tokenizer = checkpoint.tokenizer
    if settings.detect_documents and tokenizer is None:
        raise JblendError("detect_documents finds indexed text, and this model has no tokenizer.json")
    eos = checkpoint.eos
    context = checkpoint.config.context
    preamble_tokens = [preamble_ids(given, tokenizer)[: context - 1] for given in preambles or [settings.preamble]]
    instruction = tokenizer.plain(REPEAT)[: context // 3] if tokenizer else ()
    errors.require_in_vocabulary("the preamble", sum(preamble_tokens, instruction), checkpoint.config.vocabulary)

    executables = Executables(settings.compilation_cache)
    loaded, weights_hash = materialize(checkpoint, settings, emulate_gpu)
    config = loaded.config
    parallel = loaded.parallel
    dtype = loaded.norm.dtype
    profile = _choose_profile(settings, config, checkpoint.config, weights_hash, preamble_tokens)
    bank = AdapterBank(loaded, settings.max_adapters, settings.max_adapter_rank, executables)

    # The pool and the chunk cache share the memory that the weights and the bank have left.
    pool_config = replace(config, kv_heads=config.kv_heads * parallel.kv_head_copies)
    free_bytes = None if on_cpu() and not emulate_gpu else free_memory(parallel)
    longest_preamble = max(map(len, preamble_tokens))
    limits = choose_limits(pool_config, dtype.itemsize, free_bytes, settings, longest_preamble, len(instruction))
    runner = Runner(bank, limits, executables)
    backend = DeviceBackend(runner, preamble_tokens[0], instruction, cache_dtype)
    key = model_key(weights_hash, config, dtype.name, cache_dtype)
    profile = replace(profile, adapter=_choose_encoding_adapter(settings, profile, folder, key, config))

    tiers = None
    loader = None
    if limits.tiered:
        from jblend.scheduler.loading import Loader
        from jblend.store.tiers import Tiers

        if parallel.spans_hosts:
            raise JblendError(
                "an engine over several hosts has no store or host cache, since they would not load in step"
            )
        deadline = settings.store_deadline or (CPU_STORE_DEADLINE if on_cpu() else GPU_STORE_DEADLINE)
        tiers = Tiers(folder, settings.host_cache_bytes, deadline, backend.chunks, key)
        loader = Loader(tiers)

    adapters = None
    if settings.max_adapters:
        adapters = Adapters(config, settings.max_adapters, settings.max_adapter_rank, float(finfo(dtype).max))

    input_processor = InputProcessor(
        config=config,
        limits=limits,
        tokenizer=tokenizer,
        model_key=key,
        preamble=preamble_tokens[0],
        instruction=instruction,
        profile=profile,
        tiers=tiers,
        corpus=Corpus(tiers, tokenizer, config.vocabulary) if tokenizer else None,
        detects_documents=settings.detect_documents,
        adapters=adapters,
        answer_forms=AnswerForms(tokenizer, config.vocabulary, eos),
        hook_checks=runner.hooks,
        weights_hash=weights_hash,
        seed_source=Random(parallel.least_of_hosts(SystemRandom().getrandbits(62))),  # all hosts must sample alike
    )
    loop = Loop(limits, backend, WallClock(), tokenizer, eos, settings.trace, loader, parallel.spans_hosts)
    return EngineParts(input_processor, loop, runner, weights_hash)


def _open_store(settings: Settings) -> "Folder | None":
    if settings.store is None:
        return None
    from jblend.store.folder import Folder  # an engine without a store needs none of its libraries

    return Folder.open(settings.store, settings.store_dtype, settings.store_bytes)


def _choose_encoding_adapter(
    settings: Settings, profile: Profile, folder: "Folder | None", model_key: bytes, config: ModelConfig
) -> EncodingAdapter | None:
    """Return the adapter that chunks are encoded with: the one that has filled the store, or else the profile's."""
    wanted = profile.adapter if settings.encoding_adapter else None
    if folder is None:
        return wanted
    from jblend.engine.store_adapter import adapter_for_store  # an engine without a store needs no fsspec

    kept = adapter_for_store(folder, model_key, config, wanted)
    if kept and not settings.encoding_adapter:
        log.warning("encoding_adapter is off, so the chunks that one has encoded into the store %s all miss", folder)
        return None
    if kept is not wanted:
        level = logging.WARNING if settings.profile else logging.INFO  # an upgrade alone calls for nothing
        which = "its own encoding adapter" if kept else "no encoding adapter"
        log.log(
            level, "the store %s was filled with %s, and keeps to that; a new store follows the profile", folder, which
        )
    return kept


def _choose_profile(
    settings: Settings,
    config: ModelConfig,
    checkpoint_config: ModelConfig,
    weights_hash: bytes,
    preambles: Sequence[TokenIds],
) -> Profile:
    """Return the profile that the settings name, or else the one that ships for this model."""
    if settings.profile is None:
        # With other windows it is another model, and what was learned for these weights does not hold.
        is_same_model = replace(config, weight_dtype=None) == checkpoint_config  # rounding to int8 changes too little
        return shipped_profile(config, weights_hash if is_same_model else b"")
    profile = load_profile(Path(settings.profile).expanduser(), config, weights_hash)
    if profile.learned and not any(profile.for_preamble(preamble).learned for preamble in preambles):
        log.warning("%s was learned behind another preamble, so only its critical layers are used", settings.profile)
    return profile
