"""The measures of an answer, of a blend's distance from full prefill, and of its cost."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Float

from jblend.config.model import ModelConfig
from jblend.messages.request import DRIFT_LAYER, Request

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words(text: str) -> list[str]:
    """As SQuAD and LongBench compare answers: lower case, without ASCII punctuation, and then without articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()


def word_f1(answer: str, gold: Sequence[str]) -> float:
    def against(reference: list[str]) -> float:
        shared = (Counter(said) & Counter(reference)).total()
        return 2 * shared / (len(said) + len(reference)) if shared else 0.0

    said = words(answer)
    return max(against(words(each)) for each in gold)


def exact_match(answer: str, gold: Sequence[str]) -> float:
    return float(words(answer) in map(words, gold))


def rouge_l(answer: str, gold: Sequence[str]) -> float:
    """The F-measure over stemmed words, which QCFuse reports as F1."""
    return max(float(_rouge().score(each, answer)["rougeL"].fmeasure) for each in gold)


def string_match(answer: str, gold: Sequence[str]) -> float:
    """RULER's: the share of the references that the answer holds."""
    return sum(each.lower() in answer.lower() for each in gold) / len(gold)


OF_ANSWERS: dict[str, Callable[[str, Sequence[str]], float]] = {
    each.__name__: each for each in (word_f1, exact_match, rouge_l, string_match)
}


def kl(full: Float[np.ndarray, "tokens vocabulary"], blend: Float[np.ndarray, "tokens vocabulary"]) -> float:
    """KL(full || blend) in nats, averaged over tokens. Both hold log-probabilities."""
    shares = np.exp(full, dtype=np.float64)
    return max(
        float((shares * np.subtract(full, blend, where=shares > 0, out=np.zeros(full.shape))).sum(1).mean()), 0.0
    )


def compute_share(config: ModelConfig, request: Request, recomputed: Sequence[int]) -> float:
    """The multiplications up to the first token, as a share of full prefill's. Padding and encoding are left out."""
    prompt = request.prompt
    everything = np.arange(len(prompt.ids))
    start, stop = len(prompt.prefix), len(everything) - len(prompt.question)
    projection = config.hidden * (config.heads + 2 * config.kv_heads) * config.head_dim
    products = lambda rows: int((rows + 1).sum()) * config.heads * config.head_dim  # of queries and keys, in one layer
    through = lambda rows, layers: layers * (len(rows) * config.layer_weights + 2 * products(rows))
    if not request.chunks:
        return 1.0
    work = through(np.r_[:start, np.array(recomputed, int), stop : len(everything)], config.layers)
    if request.layers and request.selector.ratio > 0:
        rows = everything[stop:]
        work += through(rows, max(request.layers)) + len(rows) * projection + len(request.layers) * products(rows)
    if request.drifts:
        work += through(everything[:stop], DRIFT_LAYER) + stop * projection
    return work / through(everything, config.layers)


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer  # slow to import
    from rouge_score.tokenizers import DefaultTokenizer

    # Left to choose its tokenizer, it would say so through a handler that it puts on the root logger.
    return RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
