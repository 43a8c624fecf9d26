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
from jblend.engine.startup import Started
from jblend.errors import JblendError
from jblend.evaluation.metrics import kl
from jblend.learn import corpus, scoring
from jblend.learn.observing import Observer
from jblend.profiles import ENDING_TOKENS, Learned, Profile, even_heads, preamble_hash
from jblend.selectors import Calibrated, FullPrefill, Needs
from jblend.selectors.features import FEATURE_COUNT
from jblend.selectors.named import DEFAULT_SELECTOR
from jblend.text.prompt import TokenPrompt

log = logging.getLogger(__name__)
RIDGE = 2.0  # in tokens: a trait that few tokens have corrects little
TRIALS = 8  # prompts, at most
PLAIN = Profile((0,))


class Seen(NamedTuple):
    """What full prefill showed of some prompts over the same chunks, in the later half of the layers."""

    prompts: list[TokenPrompt]
    features: Float[np.ndarray, "chunk_tokens features"]
    error: Float[np.ndarray, "layers 2 chunk_tokens kv_heads head_dim"]  # true KV minus cached
    variance: Float[np.ndarray, "layers 2 kv_heads"]  # of the true KV
    answers: list[Float[np.ndarray, "layers kv_heads chunk_tokens"]]  # each answer's attention


def calibrate(
    started: Started, passages: list[corpus.Passage], prompts: int, critical: Sequence[int] | None
) -> tuple[Profile, dict[str, Any]]:
    """The best profile, and each candidate's KL on held-out passages."""
    observer = Observer(started)
    processor = observer.processor
    if processor.tokenizer is None:
        raise JblendError("calibration reads text, and this model has no tokenizer.json")
    Needs(attention=critical)._layers((), processor.config.layers)
    learning, held_out = (
        corpus.scenes(each, Engine(processor, started.loop), processor) for each in corpus.split(passages)
    )
    seen, correction = _correction(observer, list(islice(learning, prompts)))
    learned = Learned(
        preamble_hash(processor.preamble), (0,), np.zeros(0), np.zeros(FEATURE_COUNT, np.float32), correction
    )
    lessons = []
    for number, each in enumerate(seen, 1):
        log.info("probing the corrected KV: %d of %d", number, len(seen))
        lessons += _lessons(observer, each, learned)
    log.info("learning the scores")
    critical = tuple(critical or scoring.critical_layers(lessons, DEFAULT_SELECTOR.ratio))
    layers, heads, staleness = scoring.learn_scores(lessons, max(critical))
    even = even_heads(len(critical), processor.config.heads)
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
) -> tuple[list[Seen], Float[np.ndarray, "layers features 2 kv_heads head_dim"]]:
    """The least-squares fit of each token's KV error to its traits."""
    config, seen = observer.processor.config, []
    later = slice(config.layers // 2, None)
    gram = RIDGE * np.eye(FEATURE_COUNT)
    moments = np.zeros((config.layers, 2, FEATURE_COUNT, config.kv_heads * config.head_dim))
    for number, prompts in enumerate(scenes, 1):
        log.info("comparing cached KV with full prefill's: %d of %d", number, len(scenes))
        answers = []
        for prompt in prompts:  # the prefix cache holds the documents after the first
            (full,) = observer.run(observer.request(prompt, FullPrefill(), PLAIN, answer=True))
            looked = observer.attention(full, len(full.answer))[0, later]
            answers.append(looked.reshape(len(looked), config.kv_heads, -1, looked.shape[-1]).sum(2))
        true = observer.kv(full)
        error = true - observer.kv(*observer.run(observer.request(prompt, Calibrated(0), PLAIN, answer=False)))
        features = observer.processor.features(prompt)
        gram += features.T @ features
        moments += features.T @ error.reshape(*error.shape[:3], -1)
        seen.append(Seen(prompts, features, error[later].astype(jnp.bfloat16), true[later].var(2).sum(-1), answers))
    fitted = (np.linalg.inv(gram) @ moments).swapaxes(1, 2)
    return seen, fitted.reshape(*fitted.shape[:3], config.kv_heads, -1).astype(np.float16, "C")


def _lessons(observer: Observer, seen: Seen, learned: Learned) -> list[scoring.Lesson]:
    """A token's harm is the attention that full prefill's answer pays it, times the error left in its KV."""
    table = learned.correction[-len(seen.error) :].astype(np.float32).swapaxes(1, 2)
    left = seen.error.astype(np.float32) - (seen.features @ table.reshape(*table.shape[:3], -1)).reshape(
        seen.error.shape
    )
    error = np.sqrt(((left**2).sum(-1) / (seen.variance[:, :, None] + 1e-6)).sum(1)).swapaxes(1, 2)
    lessons = []
    for prompt, answer in zip(seen.prompts, seen.answers, strict=True):
        (placed,) = observer.run(observer.request(prompt, Calibrated(0), Profile((0,), learned), answer=False))
        attention = observer.attention(placed, len(prompt.question), min(ENDING_TOKENS, len(prompt.question)))
        harm = (answer * error).sum((0, 1)) + 1e-20
        lessons.append(scoring.Lesson(attention.copy(), seen.features, harm / harm.sum()))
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
