"""Cut an answer into the words that benchmarks compare, in English or in Chinese."""

import logging
import re
import string
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

DROP_PUNCTUATION = str.maketrans("", "", string.punctuation)
# What LongBench also drops from Chinese: the full-width and half-width signs, CJK brackets, dashes and quotes.
# Its list lacks the full-width full stop and the opening title mark, so they stay here too.
CHINESE_PUNCTUATION = re.compile(
    "[\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64\u3001-\u3003\u300b-\u3011\u3014-\u301f\u3030\u303e"
    "\u303f\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\ufe4f]"
)
HAN = re.compile("[\u3400-\u9fff]")


def english(text: str) -> list[str]:
    """Split as SQuAD and LongBench do: in lower case, without ASCII punctuation, and then without articles."""
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(DROP_PUNCTUATION)).split()


def chinese(text: str) -> list[str]:
    """Split as LongBench does: by jieba, and then in lower case, without punctuation or spaces."""
    cleaned = (CHINESE_PUNCTUATION.sub("", word.lower().translate(DROP_PUNCTUATION)) for word in segment(text))
    return [word for word in ("".join(word.split()) for word in cleaned) if word]


def splitter_for(gold: Sequence[str]) -> Callable[[str], list[str]]:
    """Return `chinese` if the first gold answer has as many Chinese characters as other words, and else `english`."""
    han_count = len(HAN.findall(gold[0]))
    return chinese if han_count and han_count >= len(re.findall("[A-Za-z]+", gold[0])) else english


def segment(text: str) -> list[str]:
    """Cut Chinese text into words with jieba."""
    return _jieba().lcut(text)


def f1(answer_words: list[str], gold_words: list[str]) -> float:
    shared = (Counter(answer_words) & Counter(gold_words)).total()
    return 2 * shared / (len(answer_words) + len(gold_words)) if shared else 0.0


@cache
def _jieba() -> Any:
    """Return a tokenizer of our own, which no dictionary that the user has loaded can change."""
    with warnings.catch_warnings(action="ignore"):  # of its old regular expressions, and of pkg_resources
        import jieba

        jieba.setLogLevel(logging.WARNING)
        tokenizer = jieba.Tokenizer()
        tokenizer.initialize()
    return tokenizer
