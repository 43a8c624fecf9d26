"""Time one step of training a LoRA adapter through `jblend.ops`, beside the same step in transformers with peft."""

import resource
from collections.abc import Callable, Iterator
from time import perf_counter

import jax
import numpy as np
import optax

from jblend import ops
from jblend.diagnostics import speed

CONTEXT_TOKENS = 700
TARGET_TOKENS = 32  # the last ones, which the loss is over
RANK = 8
LEARNING_RATE = 1e-4
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


def our_step(name: str, ids: np.ndarray) -> Callable[[], float]:
    """Return a function that takes a step of Adam on the next-token loss, and returns the loss."""
    model = ops.load(name)
    layers = model.config.layers
    shapes = {
        key.partition(".")[2]: shape for parts in model.config.projections.values() for key, shape in parts.items()
    }
    random = np.random.default_rng(0)
    adapter = {}
    for projection in PROJECTIONS:
        outputs, inputs = shapes[projection]
        a = random.normal(0, inputs**-0.5, (layers, RANK, inputs)).astype(np.float32)
        adapter[projection] = (a, np.zeros((layers, outputs, RANK), np.float32))
    optimizer = optax.adam(LEARNING_RATE)
    state = (adapter, optimizer.init(adapter))

    def loss(adapter: dict, model: object) -> jax.Array:
        hidden, _ = ops.prefill(model, ids[:-1], adapter=adapter)
        logits = ops.logits(model, hidden[-TARGET_TOKENS:])
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[-TARGET_TOKENS:]).mean()

    @jax.jit
    def update(state: tuple, model: object) -> tuple[tuple, jax.Array]:
        adapter, moments = state
        value, gradient = jax.value_and_grad(loss)(adapter, model)
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(adapter, updates), moments), value

    def step() -> float:
        nonlocal state
        state, value = jax.block_until_ready(update(state, model))
        return float(value)

    return step


def peers_step(name: str, ids: np.ndarray) -> Callable[[], float]:
    """Return the same for transformers with peft, which keeps its activations and so computes nothing twice."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(PROJECTIONS)))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], LEARNING_RATE)
    tokens = torch.tensor(ids)

    def step() -> float:
        logits = model(tokens[None, :-1], logits_to_keep=TARGET_TOKENS, use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, tokens[-TARGET_TOKENS:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def timed(step: Callable[[], float]) -> Callable[[], speed.Timing]:
    def run() -> speed.Timing:
        started = perf_counter()
        step()
        return {"seconds": perf_counter() - started}

    return run


def measure(model: str, repeats: int) -> Iterator[str]:
    """Time both steps in turns, and yield lines to print."""
    token_ids = np.random.default_rng(0).integers(1000, 9000, CONTEXT_TOKENS + 1)
    ours = our_step(model, token_ids)
    first_loss = ours()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # before the peer has loaded
    theirs = peers_step(model, token_ids)
    peers_first_loss = theirs()
    timings = speed.time_in_turns({"jblend": timed(ours), "transformers with peft": timed(theirs)}, repeats)
    seconds = ", ".join(f"{timing['seconds']:.2f} s by {name}" for name, timing in timings.items())
    yield f"a step of Adam on a rank-{RANK} LoRA, over {CONTEXT_TOKENS} tokens: {seconds}"
    yield f"its first loss: {first_loss:.4f}, and the peer's {peers_first_loss:.4f}"
    yield f"its peak resident memory: {peak_gb:.1f} GB"
