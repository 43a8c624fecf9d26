"""Measure an answer against the gold ones, a blend's distance from full prefill, and a blend's cost."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float

from jblend.config.model import ModelConfig
from jblend.evaluation import words
from jblend.messages.request import DRIFT_LAYER, Request

ANSWER_METRICS = ("word_f1", "exact_match", "rouge_l", "string_match")  # each is from 0 to 1
OFFICIAL = "official"  # the score by a benchmark's own rules. Only a task that leads with it has it.
LEAD_METRICS = (*ANSWER_METRICS, OFFICIAL)
ALL_METRICS = (*ANSWER_METRICS, "kl", "same_answer", "gold_logprob", "first_token_seconds", "compute_share")


def answer_metrics(answer: str, gold: Sequence[str]) -> dict[str, float]:
    """Return each of `ANSWER_METRICS` by name."""
    return {metric.__name__: metric(answer, gold) for metric in (word_f1, exact_match, rouge_l, string_match)}


def word_f1(answer: str, gold: Sequence[str]) -> float:
    """Return the F1 of the answer's words against those of the closest gold answer."""
    split = words.splitter_for(gold)
    return max(words.f1(split(answer), split(reference)) for reference in gold)


def exact_match(answer: str, gold: Sequence[str]) -> float:
    """Return 1 if the answer has the same words as one of the gold answers, and otherwise 0."""
    split = words.splitter_for(gold)
    return float(split(answer) in map(split, gold))


def rouge_l(answer: str, gold: Sequence[str]) -> float:
    """Return the best ROUGE-L F-measure over stemmed words, which QCFuse reports as F1."""
    return max(float(_rouge_scorer().score(reference, answer)["rougeL"].fmeasure) for reference in gold)


def string_match(answer: str, gold: Sequence[str]) -> float:
    """Return RULER's metric: the share of the gold answers that the answer holds, ignoring case."""
    return sum(reference.lower() in answer.lower() for reference in gold) / len(gold)


def kl(full: Float[np.ndarray, "tokens vocabulary"], blend: Float[np.ndarray, "tokens vocabulary"]) -> float:
    """Return KL(full || blend) in nats, averaged over tokens. Both hold log-probabilities."""
    probabilities = np.exp(full, dtype=np.float64)
    log_ratios = np.subtract(full, blend, where=probabilities > 0, out=np.zeros(full.shape))
    mean = float((probabilities * log_ratios).sum(1).mean())
    return max(mean, 0.0)  # rounding can take it below


def compute_share(config: ModelConfig, request: Request, recomputed: Sequence[int]) -> float:
    """Return the multiplications up to the first token, as a share of full prefill's.

    The selector's own passes count. Padding, and the encoding of chunks, do not.
    """
    if not request.chunks:
        return 1.0
    prompt = request.prompt
    all_positions = np.arange(len(prompt.ids))
    extra_tokens = 0 if request.is_extra is None else int(request.is_extra.sum())  # full prefill has none
    qkv_cost = config.hidden * (config.heads + 2 * config.kv_heads) * config.head_dim  # of one token in one layer

    def qk_cost(positions: np.ndarray) -> int:
        """Count one layer's products of these queries with their keys. Weighing the values costs as much again."""
        return int((positions + 1).sum()) * config.heads * config.head_dim

    def forward_cost(positions: np.ndarray, layers: int) -> int:
        return layers * (len(positions) * config.layer_weights + 2 * qk_cost(positions))

    computed = np.concatenate([np.delete(all_positions, prompt.chunk_positions), np.array(recomputed, int)])
    cost = forward_cost(computed, config.layers)
    for round in request.rounds:
        if request.needs_probe(round):  # the probe stops after its deepest layer's projection
            probed = np.concatenate([round.gaps, all_positions[round.stop : round.question.stop]])
            cost += forward_cost(probed, max(request.probed_layers)) + len(probed) * qkv_cost
            cost += len(request.probed_layers) * qk_cost(probed)
        if request.measures_drift and round.chunks:  # CacheBlend's pass, which takes the prefix along
            passed = all_positions[round.start if round.number else 0 : round.stop]
            cost += forward_cost(passed, DRIFT_LAYER) + len(passed) * qkv_cost
    if request.attention_exponent != 1:  # attention runs in two parts, and again for each one's log-sum-exp
        cost += config.layers * 4 * qk_cost(computed)
    return cost / forward_cost(np.arange(len(prompt.ids) - extra_tokens), config.layers)


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import
    from rouge_score.tokenizers import DefaultTokenizer

    # Left to choose its tokenizer, it would say so through a handler that it puts on the root logger.
    return RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
