"""From unlabelled prompts to a profile: the correction, then the scores, then the trial that each must win."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.evaluation.quality.metrics import kl
from jblend.learn import corpus, scoring
from jblend.learn.observing import Observer
from jblend.profiles import ENDING, Learned, Profile, even_heads, preamble_hash
from jblend.prompt import TokenPrompt
from jblend.selectors import Calibrated, FullPrefill, Needs
from jblend.selectors.named import DEFAULT_SELECTOR
from jblend.selectors.traits import TRAITS
from jblend.startup import Started

log = logging.getLogger(__name__)
RIDGE = 2.0  # in tokens: a trait that few tokens have corrects little
TRIALS = 8  # prompts, at most
PLAIN = Profile((0,))


class Seen(NamedTuple):
    """What full prefill showed of some prompts over the same chunks, in the later half of the layers."""

    prompts: list[TokenPrompt]
    traits: Float[np.ndarray, "chunk_tokens traits"]
    error: Float[np.ndarray, "layers 2 chunk_tokens kv_heads head_dim"]  # true KV minus cached
    variance: Float[np.ndarray, "layers 2 kv_heads"]  # of the true KV
    answers: list[Float[np.ndarray, "layers kv_heads chunk_tokens"]]  # each answer's attention


def calibrate(
    started: Started, passages: list[corpus.Passage], prompts: int, critical: Sequence[int] | None
) -> tuple[Profile, dict[str, Any]]:
    """The best profile, and each candidate's KL on held-out passages."""
    observer = Observer(started)
    intake = observer.intake
    if intake.tokenizer is None:
        raise JblendError("calibration reads text, and this model has no tokenizer.json")
    Needs(attention=critical)._layers((), intake.config.layers)
    learning, held_out = (corpus.scenes(each, Engine(intake, started.loop), intake) for each in corpus.split(passages))
    seen, correction = _correction(observer, list(islice(learning, prompts)))
    learned = Learned(preamble_hash(intake.preamble), (0,), np.zeros(0), np.zeros(TRAITS, np.float32), correction)
    lessons = []
    for number, each in enumerate(seen, 1):
        log.info("probing the corrected KV: %d of %d", number, len(seen))
        lessons += _lessons(observer, each, learned)
    log.info("learning the scores")
    critical = tuple(critical or scoring.critical_layers(lessons, DEFAULT_SELECTOR.ratio))
    layers, heads, staleness = scoring.learn_scores(lessons, max(critical))
    even = even_heads(len(critical), intake.config.heads)
    candidates = {
        "nothing learned": Profile(critical),
        "correction": Profile(critical, replace(learned, layers=tuple(sorted(critical)), heads=even)),
        "correction and scores": Profile(critical, replace(learned, layers=layers, heads=heads, staleness=staleness)),
    }
    kls = _trial(observer, list(islice(held_out, min(-(-prompts // 3), TRIALS))), list(candidates.values()))
    # A few questions have most of the KL, so the geometric mean tells candidates apart with far fewer of them.
    typical = dict(zip(candidates, np.exp(np.log(kls + 1e-6).mean(0)).round(6).tolist(), strict=True))
    best = min(typical, key=typical.__getitem__)
    return candidates[best], {"questions": len(kls), "geometric_mean_kl": typical, "kept": best}


def _correction(
    observer: Observer, scenes: list[list[TokenPrompt]]
) -> tuple[list[Seen], Float[np.ndarray, "layers traits 2 kv_heads head_dim"]]:
    """The least-squares fit of each token's KV error to its traits."""
    config, seen = observer.intake.config, []
    later = slice(config.layers // 2, None)
    gram = RIDGE * np.eye(TRAITS)
    moments = np.zeros((config.layers, 2, TRAITS, config.kv_heads * config.head_dim))
    for number, prompts in enumerate(scenes, 1):
        log.info("comparing cached KV with full prefill's: %d of %d", number, len(scenes))
        answers = []
        for prompt in prompts:  # the prefix cache holds the documents after the first
            (full,) = observer.run(observer.request(prompt, FullPrefill(), PLAIN, answer=True))
            looked = observer.attention(full, len(full.answer))[0, later]
            answers.append(looked.reshape(len(looked), config.kv_heads, -1, looked.shape[-1]).sum(2))
        true = observer.kv(full)
        error = true - observer.kv(*observer.run(observer.request(prompt, Calibrated(0), PLAIN, answer=False)))
        traits = observer.intake.traits(prompt)
        gram += traits.T @ traits
        moments += traits.T @ error.reshape(*error.shape[:3], -1)
        seen.append(Seen(prompts, traits, error[later].astype(jnp.bfloat16), true[later].var(2).sum(-1), answers))
    fitted = (np.linalg.inv(gram) @ moments).swapaxes(1, 2)
    return seen, fitted.reshape(*fitted.shape[:3], config.kv_heads, -1).astype(np.float16, "C")


def _lessons(observer: Observer, seen: Seen, learned: Learned) -> list[scoring.Lesson]:
    """A token's harm is the attention that full prefill's answer pays it, times the error left in its KV."""
    table = learned.correction[-len(seen.error) :].astype(np.float32).swapaxes(1, 2)
    left = seen.error.astype(np.float32) - (seen.traits @ table.reshape(*table.shape[:3], -1)).reshape(seen.error.shape)
    error = np.sqrt(((left**2).sum(-1) / (seen.variance[:, :, None] + 1e-6)).sum(1)).swapaxes(1, 2)
    lessons = []
    for prompt, answer in zip(seen.prompts, seen.answers, strict=True):
        (placed,) = observer.run(observer.request(prompt, Calibrated(0), Profile((0,), learned), answer=False))
        attention = observer.attention(placed, len(prompt.question), min(ENDING, len(prompt.question)))
        harm = (answer * error).sum((0, 1)) + 1e-20
        lessons.append(scoring.Lesson(attention.copy(), seen.traits, harm / harm.sum()))
    return lessons


def _trial(
    observer: Observer, scenes: list[list[TokenPrompt]], profiles: list[Profile]
) -> Float[np.ndarray, "questions profiles"]:
    """The default selector's KL to full prefill with each profile."""
    kls = []
    for number, prompts in enumerate(scenes, 1):
        log.info("trying the profiles on held-out passages: %d of %d", number, len(scenes))
        for prompt in prompts:
            (full,) = observer.run(observer.request(prompt, FullPrefill(), PLAIN, answer=True, forced=(None,)))
            forced = (tuple(full.answer),)
            blends = observer.run(*(observer.request(prompt, DEFAULT_SELECTOR, p, False, forced) for p in profiles))
            exact, *others = (np.concatenate(each.distributions[0]) for each in (full, *blends))
            kls.append([kl(exact, each) for each in others])
    return np.array(kls)
