"""Load a model, and put together the parts that an engine, a sweep or a calibration drives."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from random import Random, SystemRandom
from typing import TYPE_CHECKING, NamedTuple

from jblend import errors
from jblend.config.settings import Settings
from jblend.config.sizing import choose_limits
from jblend.engine.input_processor import InputProcessor
from jblend.errors import JblendError
from jblend.host.clock import WallClock
from jblend.profiles import Profile, load_profile, shipped_profile
from jblend.scheduler.loop import Loop
from jblend.store.keys import model_key
from jblend.text.preamble import REPEAT, preamble_ids

if TYPE_CHECKING:
    from jblend.backends.runner import Runner
    from jblend.store.folder import Folder

log = logging.getLogger(__name__)


class Started(NamedTuple):
    processors: list[InputProcessor]  # one for each preamble
    loop: Loop
    runner: "Runner"
    profile: Profile
    weights: bytes  # their hash


def start(
    model: str | os.PathLike[str],
    settings: Settings,
    preambles: Sequence[str | Sequence[int] | None] = (),
    emulate_gpu: bool = False,
) -> Started:
    """`preambles` stand in for that of the settings, and share the weights, the pool and the chunk cache.

    With `emulate_gpu` a CPU runs the engine in a GPU's form, with interpreted kernels. That is slow, and is for checks.
    """
    # Imported here, so that `import jblend` does not load jax.
    from jax.numpy import finfo

    from jblend.backends.bank import Bank
    from jblend.backends.device import DeviceBackend
    from jblend.backends.executables import Executables
    from jblend.backends.runner import Runner
    from jblend.engine.adapters import Adapters
    from jblend.model.checkpoint import Checkpoint
    from jblend.model.loading import free_memory, materialize, on_cpu

    folder = _folder(settings)  # before the model takes its time
    kept = folder.dtype if folder else settings.store_dtype
    checkpoint = Checkpoint.open(model, settings.max_model_len)
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    behind = [preamble_ids(each, tokenizer)[: config.context - 1] for each in preambles or [settings.preamble]]
    instruction = tokenizer.plain(REPEAT)[: config.context // 3] if tokenizer else ()
    errors.require_in_vocabulary("the preamble", sum(behind, instruction), config.vocabulary)
    executables = Executables(settings.compilation_cache)
    loaded, weights = materialize(checkpoint, settings, emulate_gpu)
    config, parallel, dtype = loaded.config, loaded.parallel, loaded.norm.dtype
    if settings.profile is None:
        same = config == checkpoint.config  # other windows make it another model
        profile = shipped_profile(config, weights if same else b"")
    else:
        profile = load_profile(Path(settings.profile).expanduser(), config, weights)
        if profile.learned and not any(profile.for_preamble(each).learned for each in behind):
            log.warning(
                "%s was learned behind another preamble, so only its critical layers are used", settings.profile
            )
    bank = Bank(loaded, settings.max_adapters, settings.max_adapter_rank, executables)
    adapters = Adapters(config, settings.max_adapters, settings.max_adapter_rank, float(finfo(dtype).max))
    pooled = replace(config, kv_heads=config.kv_heads * parallel.kv_head_copies)
    free = None if on_cpu() and not emulate_gpu else free_memory(parallel)
    limits = choose_limits(pooled, dtype.itemsize, free, settings, max(map(len, behind)), len(instruction))
    key, runner = model_key(weights, config, dtype.name, kept), Runner(bank, limits, executables)
    backend, tiers, loader = DeviceBackend(runner, behind[0], instruction, kept), None, None
    if limits.tiered and parallel.spans_hosts:
        raise JblendError("an engine over several hosts has no store or host cache, since they would not load in step")
    if limits.tiered:
        from jblend.scheduler.loading import Loader
        from jblend.store.tiers import Tiers

        deadline = settings.store_deadline or (10 if on_cpu() else 2)
        loader = Loader(tiers := Tiers(folder, settings.host_cache_bytes, deadline, backend.chunks, key))
    seeds = Random(parallel.least_of_hosts(SystemRandom().getrandbits(62)))  # hosts must draw alike
    shared = tiers, adapters if settings.max_adapters else None, seeds
    processors = [
        InputProcessor(config, limits, tokenizer, key, ids, instruction, profile.for_preamble(ids), *shared)
        for ids in behind
    ]
    loop = Loop(limits, backend, WallClock(), tokenizer, checkpoint.eos, settings.trace, loader, parallel.spans_hosts)
    return Started(processors, loop, runner, profile, weights)


def _folder(settings: Settings) -> "Folder | None":
    if settings.store is None:
        return None
    from jblend.store.folder import Folder  # an engine without a store needs none of its libraries

    return Folder.open(settings.store, settings.store_dtype, settings.store_bytes)
