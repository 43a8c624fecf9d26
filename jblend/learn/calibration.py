"""Learn a profile from unlabelled passages: the correction, then the scores, then a trial of both on held-out text."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from jblend.engine import Engine, raise_first_error
from jblend.errors import JblendError
from jblend.evaluation.metrics import kl
from jblend.learn import corpus, scoring
from jblend.learn.correction import fit_correction, make_training_examples
from jblend.learn.inspecting import full_prefill_request
from jblend.messages.request import Sampling
from jblend.profiles import Learned, Profile, even_heads, preamble_hash
from jblend.selectors import Needs
from jblend.selectors.features import FEATURE_COUNT
from jblend.selectors.named import DEFAULT_SELECTOR

log = logging.getLogger(__name__)

MAX_TRIAL_CONTEXTS = 8


class Trial(NamedTuple):
    """How the candidate profiles did on held-out passages. A profile's file has these fields under `held_out`."""

    questions: int
    geometric_mean_kl: dict[str, float]  # by the candidate's name
    kept: str  # the name of the best


class Calibration(NamedTuple):
    """The best profile, and the trial that it won."""

    profile: Profile
    trial: Trial


def calibrate(
    engine: Engine, passages: list[corpus.Passage], context_count: int, critical_layers: Sequence[int] | None
) -> Calibration:
    """Learn from `context_count` contexts of these passages. Without `critical_layers`, find those too."""
    processor = engine.input_processor
    if processor.tokenizer is None:
        raise JblendError("calibration reads text, and this model has no tokenizer.json")
    Needs(attention=critical_layers)._layers((), processor.config.layers)  # refuses layers that the model lacks
    training_passages, held_out_passages = corpus.split_held_out(passages)

    fit = fit_correction(engine, list(islice(corpus.make_contexts(training_passages, engine), context_count)))
    learned = Learned(  # only the correction is known so far
        preamble=preamble_hash(processor.preamble),
        layers=(0,),
        heads=np.zeros(0),
        staleness=np.zeros(FEATURE_COUNT, np.float32),
        correction=fit.correction,
    )
    examples = []
    for number, context in enumerate(fit.contexts, 1):
        log.info("probing the corrected KV: %d of %d", number, len(fit.contexts))
        examples += make_training_examples(engine, context, learned)

    log.info("learning the scores")
    critical_layers = tuple(critical_layers or scoring.find_critical_layers(examples, DEFAULT_SELECTOR.ratio))
    layers, heads, staleness = scoring.learn_score_weights(examples, deepest_layer=max(critical_layers))
    plain_heads = even_heads(len(critical_layers), processor.config.heads)
    correction_only = replace(learned, layers=tuple(sorted(critical_layers)), heads=plain_heads)
    correction_and_scores = replace(learned, layers=layers, heads=heads, staleness=staleness)
    candidates = {
        "nothing learned": Profile(critical_layers),
        "correction": Profile(critical_layers, correction_only),
        "correction and scores": Profile(critical_layers, correction_and_scores),
    }

    trial_count = min(math.ceil(context_count / 3), MAX_TRIAL_CONTEXTS)
    trial = _run_trial(engine, list(islice(corpus.make_contexts(held_out_passages, engine), trial_count)), candidates)
    return Calibration(candidates[trial.kept], trial)


def _run_trial(engine: Engine, contexts: list[corpus.Context], candidates: dict[str, Profile]) -> Trial:
    """Find the profile with which the default selector has the lowest KL to full prefill."""
    processors = [engine.input_processor.with_profile(profile) for profile in candidates.values()]
    kls = []  # [questions, candidates]
    for number, prompts in enumerate(contexts, 1):
        log.info("trying the profiles on held-out passages: %d of %d", number, len(contexts))
        for prompt in prompts:
            (full,) = engine.run_requests([full_prefill_request(engine, prompt, continuations=(None,))])
            raise_first_error([full])
            full_answer_ids = tuple(full.result().token_ids)
            requests = [
                processor.make_request(prompt, Sampling(1), DEFAULT_SELECTOR, continuations=(full_answer_ids,))
                for processor in processors
            ]
            blends = engine.run_requests(requests)
            raise_first_error(blends)
            kls.append([kl(full.continuation_logprobs()[0], blend.continuation_logprobs()[0]) for blend in blends])

    # A few questions have most of the KL, so the geometric mean tells candidates apart with far fewer of them.
    geometric_means = np.exp(np.log(np.array(kls) + 1e-6).mean(0))
    kl_by_name = dict(zip(candidates, geometric_means.round(6).tolist(), strict=True))
    return Trial(questions=len(kls), geometric_mean_kl=kl_by_name, kept=min(kl_by_name, key=kl_by_name.__getitem__))
