"""Train an encoding adapter on top of a profile, and keep it if it wins on held-out text."""

import logging
import math
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jblend.config.model import ModelConfig
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.learn import corpus
from jblend.learn.adapter_loss import AdapterLoss
from jblend.learn.calibration import MAX_TRIAL_CONTEXTS, Trial, run_trial, take_in_time
from jblend.learn.contexts import ContextMaker
from jblend.ops.blending import Lora
from jblend.profiles import EncodingAdapter, Profile
from jblend.profiles.adapter import matrix_shapes

log = logging.getLogger(__name__)

RANK = 8
LEARNING_RATE = 5e-4  # at the first step; it falls linearly to 0
# A question costs a tenth of what its documents do, so a step has many questions about few passages.
QUESTIONS_PER_STEP = 8
PASSAGES_PER_STEP = (3, 5)
SEED = 1  # so that the contexts are not those that the correction was fitted to
TRAINING_ENDS_AT = 0.85  # as a share of a time budget. The trial has the rest.
TRIAL_RATIOS = (0.05, 0.1, 0.15)  # at a single one, luck in the selection would hide much of the gain
ADAM = optax.scale_by_adam()


class Adapted(NamedTuple):
    """The better of the profile with the adapter and without, and the trial that it won."""

    profile: Profile
    trial: Trial
    steps: int  # that the adapter was trained for


def why_untrainable(engine: Engine, profile: Profile) -> str | None:
    """Say why no adapter can be trained for this profile, or return None."""
    if profile.for_preamble(engine.input_processor.preamble).learned is None:
        return "the profile has no correction for this preamble"
    if engine.input_processor.tokenizer is None:
        return "this model has no tokenizer.json"
    if engine.info.model.parallel.mesh is not None:
        return "training runs on one device, without tensor_parallel"
    return None


def add_adapter(
    engine: Engine, profile: Profile, passages: list[corpus.Passage], steps: int, seconds: float = math.inf
) -> Adapted:
    """Train for up to `steps` steps, or for as many as `seconds` allow. Ask `why_untrainable` first."""
    started = monotonic()
    training_passages, held_out_passages = corpus.split_held_out(passages)
    try:
        adapter, steps = train_adapter(engine, profile, training_passages, steps, seconds * TRAINING_ENDS_AT)
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise JblendError(f"the device failed in training: {reason}; try fewer pages, or --quick") from error

    candidates = {"no adapter": profile, "adapter": replace(profile, adapter=adapter)}
    held_out = ContextMaker(engine, held_out_passages).varied()
    count = min(math.ceil(steps / 3), 2 * MAX_TRIAL_CONTEXTS)  # it is a closer race than the correction's
    contexts = take_in_time(started + seconds, held_out, count, "trying the adapter")
    trial = run_trial(engine, contexts, candidates, TRIAL_RATIOS)
    return Adapted(candidates[trial.kept], trial, steps)


def train_adapter(
    engine: Engine, profile: Profile, passages: list[corpus.Passage], steps: int, seconds: float
) -> tuple[EncodingAdapter, int]:
    """Return the adapter, and how many steps it had. The learning rate reaches 0 with the steps or with the time."""
    assert profile.learned is not None
    started = monotonic()
    engine.forget_all_chunks()  # the gradient needs their memory
    loss = AdapterLoss(engine, profile.learned)
    adapter = _untrained(engine.input_processor.config)
    adam_state = ADAM.init(adapter)
    contexts = ContextMaker(engine, passages, SEED).varied(QUESTIONS_PER_STEP, PASSAGES_PER_STEP)
    done = 0
    for prompts in take_in_time(started + seconds, contexts, steps, "training the encoding adapter"):
        progress = max(done / steps, (monotonic() - started) / seconds) if done else 0
        value, gradient, kl = loss(adapter, list(dict.fromkeys(prompts)))
        log.info("KL at ratio 0 on this context: %.3f", kl)
        done += 1
        if not math.isfinite(value + float(optax.tree.norm(gradient))):
            raise JblendError(f"the adapter's gradient at step {done} is not finite; try the dtype bfloat16 or float32")
        adapter, adam_state = _update(adapter, adam_state, gradient, LEARNING_RATE * max(1 - progress, 0))
    matrices = jax.tree.map(lambda matrix: np.asarray(matrix, np.float16), adapter)
    return EncodingAdapter(profile.learned.preamble, matrices), done


def _untrained(config: ModelConfig) -> Lora:
    """Return an adapter that changes nothing yet: as in peft, A is random and B is 0."""
    random = np.random.default_rng(0)
    return {
        name: (jnp.asarray(random.uniform(-1, 1, a_shape) / math.sqrt(a_shape[-1]), jnp.float32), jnp.zeros(b_shape))
        for name, (a_shape, b_shape) in matrix_shapes(config, RANK).items()
    }


@jax.jit
def _update(adapter: Lora, adam_state: Any, gradient: Lora, learning_rate: float) -> tuple[Lora, Any]:
    """Take one step of Adam. Each context's gradient gets the same length, since a few have most of the KL."""
    gradient = dict(gradient)
    for name in ("k_proj", "v_proj"):  # the first layer's KV is exact already, and `jblend check` relies on that
        a, b = gradient[name]
        gradient[name] = (a, b.at[0].set(0))
    gradient = optax.tree.scale(1 / (optax.tree.norm(gradient) + 1e-12), gradient)
    direction, adam_state = ADAM.update(gradient, adam_state)
    return optax.tree.add_scale(adapter, -learning_rate, direction), adam_state
