"""Learn a profile from unlabelled passages: the correction, then the scores, then a trial of both on held-out text."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import monotonic
from typing import NamedTuple

import numpy as np

from jblend.engine import Engine, raise_first_error
from jblend.errors import JblendError
from jblend.evaluation.metrics import kl
from jblend.learn import corpus, inspecting, scoring
from jblend.learn.contexts import Context, ContextMaker
from jblend.learn.correction import ErrorStatistics
from jblend.messages.request import Sampling
from jblend.profiles import Learned, Profile, even_heads, preamble_hash
from jblend.selectors import Calibrated, Needs
from jblend.selectors.features import FEATURE_COUNT
from jblend.selectors.named import DEFAULT_SELECTOR

log = logging.getLogger(__name__)

MAX_SCORING_CONTEXTS = 48  # their attention is all kept, for every head
MAX_TRIAL_CONTEXTS = 8
# As shares of a time budget. The trial has the rest.
CORRECTION_ENDS_AT = 0.4
SCORES_END_AT = 0.75


class Trial(NamedTuple):
    """How the candidate profiles did on held-out passages. A profile's file has these fields under `held_out`."""

    questions: int
    geometric_mean_kl: dict[str, float]  # by the candidate's name
    kept: str  # the name of the best


class Calibration(NamedTuple):
    """The best profile, and the trial that it won."""

    profile: Profile
    trial: Trial
    contexts: int  # that the correction was fitted to


def calibrate(
    engine: Engine,
    passages: list[corpus.Passage],
    context_count: int,
    critical_layers: Sequence[int] | None,
    seconds: float = math.inf,
) -> Calibration:
    """Learn from up to `context_count` contexts of these passages. Without `critical_layers`, find those too.

    Each stage takes no new context once its share of `seconds` has passed.
    """
    processor = engine.input_processor
    if processor.tokenizer is None:
        raise JblendError("calibration reads text, and this model has no tokenizer.json")
    Needs(attention=critical_layers)._layers((), processor.config.layers)  # refuses layers that the model lacks
    training_passages, held_out_passages = corpus.split_held_out(passages)
    maker = ContextMaker(engine, training_passages)
    started = monotonic()

    statistics = ErrorStatistics(processor.config)
    fitted = 0
    deadline = started + seconds * CORRECTION_ENDS_AT
    contexts = maker.varied(questions=1)
    for (prompt,) in take_in_time(deadline, contexts, context_count, "comparing cached KV with the true"):
        statistics.add(processor.features(prompt), *inspecting.cached_and_true_kv(engine, prompt))
        fitted += 1
    log.info("fitting the correction")
    fit = statistics.solve()
    learned = Learned(  # only the correction is known so far
        preamble=preamble_hash(processor.preamble),
        layers=(0,),
        heads=np.zeros(0),
        staleness=np.zeros(FEATURE_COUNT, np.float32),
        correction=fit.beside_the_map,
        kv_map=fit.kv_map,
    )

    # These are new contexts, since on those that it was fitted to the correction leaves too little.
    examples = []
    count = min(math.ceil(context_count / 2), MAX_SCORING_CONTEXTS)
    for prompts in take_in_time(started + seconds * SCORES_END_AT, maker.varied(), count, "probing the corrected KV"):
        examples += inspecting.make_training_examples(engine, prompts, learned)
    log.info("learning the scores")
    critical_layers = tuple(critical_layers or scoring.find_critical_layers(examples, DEFAULT_SELECTOR.ratio))
    layers, heads, staleness = scoring.learn_score_weights(examples, deepest_layer=max(critical_layers))

    with_map = replace(learned, layers=layers, heads=heads, staleness=staleness)
    without_map = replace(with_map, correction=fit.features_alone, kv_map=None)
    plain_heads = even_heads(len(critical_layers), processor.config.heads)
    without_scores = replace(
        without_map, layers=tuple(sorted(critical_layers)), heads=plain_heads, staleness=learned.staleness
    )
    candidates = {
        "nothing learned": Profile(critical_layers),
        "correction": Profile(critical_layers, without_scores),
        "correction and scores": Profile(critical_layers, without_map),
        "map and scores": Profile(critical_layers, with_map),
    }
    count = min(math.ceil(context_count / 3), MAX_TRIAL_CONTEXTS)
    held_out = ContextMaker(engine, held_out_passages).varied()
    contexts = take_in_time(started + seconds, held_out, count, "trying on held-out passages")
    trial = run_trial(engine, contexts, candidates)
    return Calibration(candidates[trial.kept], trial, fitted)


def take_in_time(deadline: float, contexts: Iterator[Context], count: int, activity: str) -> Iterator[Context]:
    """Yield `count` contexts, or those that begin before the deadline, but always the first."""
    for number in range(1, count + 1):
        log.info("%s: %d of %s%d", activity, number, "" if deadline == math.inf else "at most ", count)
        yield next(contexts)
        if monotonic() > deadline:
            return


def run_trial(
    engine: Engine,
    contexts: Iterator[Context],
    candidates: dict[str, Profile],
    ratios: Sequence[float] = (DEFAULT_SELECTOR.ratio,),
) -> Trial:
    """Find the profile with which the default selector has the lowest KL to full prefill, over these ratios."""
    processors = [engine.input_processor.with_profile(profile) for profile in candidates.values()]
    kls = []  # [questions, ratios * candidates]
    for prompts in contexts:
        for prompt in prompts:
            (full,) = engine.run_requests([inspecting.full_prefill_request(engine, prompt, continuations=(None,))])
            raise_first_error([full])
            full_answer_ids = tuple(full.result().token_ids)
            requests = [
                processor.make_request(prompt, Sampling(1), Calibrated(ratio), continuations=(full_answer_ids,))
                for ratio in ratios
                for processor in processors
            ]
            blends = engine.run_requests(requests)
            raise_first_error(blends)
            kls.append([kl(full.continuation_logprobs()[0], blend.continuation_logprobs()[0]) for blend in blends])

    # A few questions have most of the KL, so the geometric mean tells candidates apart with far fewer of them.
    geometric_means = np.exp(np.log(np.reshape(kls, (-1, len(candidates))) + 1e-6).mean(0))
    kl_by_name = dict(zip(candidates, geometric_means.round(6).tolist(), strict=True))
    return Trial(questions=len(kls), geometric_mean_kl=kl_by_name, kept=min(kl_by_name, key=kl_by_name.__getitem__))
