"""Score an answer by the rules of its benchmark's own evaluation script."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from statistics import fmean

from jblend.evaluation import words
from jblend.evaluation.tasks.example import Example

Scorer = Callable[[str, str, Example], float]  # of an answer, one gold answer, and their example
YES_OR_NO = (["yes"], ["no"], ["noanswer"])
FIRST_LINE_ONLY = ("trec", "triviaqa", "samsum", "lsht")  # LongBench's few-shot tasks, where a model goes on
# These score the mean over the gold answers, and not the best.
NEED_ALL_ANSWERS = ("ruler/niah", "ruler/vt", "ruler/cwe", "ruler/fwe")
# LongBench v2 looks for the second only in an answer that lacks the first.
CHOICE_PATTERNS = (re.compile(r"The correct answer is \(([A-D])\)"), re.compile("The correct answer is ([A-D])"))


def official_score(answer: str, example: Example) -> float:
    """Return the score against the gold answers, from 0 to 1. A benchmark that is not listed goes by F1."""
    if example.benchmark.removeprefix("longbench/") in FIRST_LINE_ONLY:
        answer = answer.lstrip("\n").split("\n")[0]
    scorer = SCORERS.get(example.benchmark, _english_f1)
    scores = [scorer(answer, gold, example) for gold in example.answers]
    return fmean(scores) if example.benchmark in NEED_ALL_ANSWERS else max(scores)


def _english_f1(answer: str, gold: str, example: Example) -> float:
    return words.f1(words.english(answer), words.english(gold))


def _chinese_f1(answer: str, gold: str, example: Example) -> float:
    return words.f1(words.chinese(answer), words.chinese(gold))


def _musique_f1(answer: str, gold: str, example: Example) -> float:
    """Two answers without a word agree."""
    return _english_f1(answer, gold, example) if words.english(answer + " " + gold) else 1.0


def _multi_hop_f1(answer: str, gold: str, example: Example) -> float:
    """A yes or a no gets no partial credit."""
    answer_words = words.english(answer)
    gold_words = words.english(gold)
    if answer_words in YES_OR_NO or gold_words in YES_OR_NO:
        return float(answer_words == gold_words)
    return words.f1(answer_words, gold_words)


def _subspan_match(answer: str, gold: str, example: Example) -> float:
    """Only the first line counts, since a model could otherwise score by copying the documents."""
    gold_text = " ".join(words.english(gold))
    return float(bool(gold_text) and gold_text in " ".join(words.english(answer.split("\n")[0])))


def _rouge_l(answer: str, gold: str, example: Example) -> float:
    from rouge import Rouge

    try:
        return Rouge(metrics=["rouge-l"]).get_scores(answer, gold)[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # it refuses an empty text, and LongBench counts any failure as 0
        return 0.0


def _chinese_rouge_l(answer: str, gold: str, example: Example) -> float:
    return _rouge_l(" ".join(words.segment(answer)), " ".join(words.segment(gold)), example)


def _share_of_numbers(answer: str, gold: str, example: Example) -> float:
    """The gold answer is a count, or names a paragraph by its number."""
    numbers = re.findall(r"\d+", answer)
    right = re.findall(r"\d+", gold)[:1]
    return sum(number in right for number in numbers) / max(len(numbers), 1)


def _share_of_classes(answer: str, gold: str, example: Example) -> float:
    """The credit is split over all the classes that the answer names, but for those inside the right one's name."""
    named = [name for name in example.classes if name in answer and (name == gold or name not in gold)]
    return 1 / len(named) if gold in named else 0.0


def _code_similarity(answer: str, gold: str, example: Example) -> float:
    """The first line without a comment or a backtick counts, in whole percent."""
    lines = (line for line in answer.lstrip("\n").split("\n") if not re.search("[`#]|//", line))
    return round(100 * SequenceMatcher(None, next(lines, ""), gold).ratio()) / 100


def _holds(answer: str, gold: str, example: Example) -> float:
    """The gold answer may stand anywhere in the answer, in any case."""
    return float(gold.lower() in answer.lower())


def _chosen_letter(answer: str, gold: str, example: Example) -> float:
    """The first letter that is given in the asked words counts. Markdown's stars are ignored."""
    letters = [letter for pattern in CHOICE_PATTERNS for letter in pattern.findall(answer.replace("*", ""))]
    return float(letters[:1] == [gold])


SCORERS: dict[str, Scorer] = {
    "hotpotqa": _multi_hop_f1,
    "2wikimultihopqa": _multi_hop_f1,
    "musique": _musique_f1,
    "lost_in_the_middle": _subspan_match,
    "longbench/multifieldqa_zh": _chinese_f1,
    "longbench/dureader": _chinese_rouge_l,
    "longbench/vcsum": _chinese_rouge_l,
    "longbench/lsht": _share_of_classes,
    "longbench/passage_retrieval_zh": _share_of_numbers,
    "longbench/gov_report": _rouge_l,
    "longbench/qmsum": _rouge_l,
    "longbench/multi_news": _rouge_l,
    "longbench/samsum": _rouge_l,
    "longbench/trec": _share_of_classes,
    "longbench/passage_retrieval_en": _share_of_numbers,
    "longbench/passage_count": _share_of_numbers,
    "longbench/lcc": _code_similarity,
    "longbench/repobench-p": _code_similarity,
    "longbench_v2": _chosen_letter,
    **dict.fromkeys((*NEED_ALL_ANSWERS, "ruler/qa"), _holds),
}
# Tasks from these lead with the official score, unless they say otherwise. HotpotQA is usually given LongBench's F1.
LEAD_WITH_OFFICIAL = SCORERS.keys() - {"hotpotqa"}
