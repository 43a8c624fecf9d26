"""Choose what a task leaves unsaid: how its question is put, and how its answer is opened, ended and scored."""

from collections.abc import Sequence
from typing import NamedTuple

from jblend.evaluation import words
from jblend.evaluation.metrics import OFFICIAL
from jblend.evaluation.official import LEAD_WITH_OFFICIAL
from jblend.evaluation.tasks.example import Example

ANSWER_STYLES = ("short", "long")


class Wording(NamedTuple):
    """The settings of a task whose defaults depend on its data. Each has the name of the task's field."""

    system: str
    question: str
    answer_start: str
    stop: tuple[str, ...]
    max_tokens: int
    metric: str


# Small models restate the question unless the answer is opened for them. The closing quote then ends it.
SHORT = Wording("Answer from the documents.", "Question: {question}", 'The answer is "', ('"',), 24, "word_f1")
LONG = SHORT._replace(answer_start="", stop=(), max_tokens=512, metric="rouge_l")
FRAMED = Wording("", "{question}", "", (), 128, OFFICIAL)  # the benchmark's frame has all the words
SUMMARIZE = "Summarize the documents.{question}"  # for data whose questions are blank
SUMMARIZE_IN_CHINESE = "请总结以上内容。{question}"

# The benchmarks whose answers are not short phrases, with the most tokens that their authors allow.
MAX_TOKENS = {
    "longbench/gov_report": 512,
    "longbench/qmsum": 512,
    "longbench/multi_news": 512,
    "longbench/vcsum": 512,
    "longbench/samsum": 128,
    "longbench/dureader": 128,
    "longbench_v2": 128,
    "ruler/niah": 128,
    "ruler/vt": 30,
    "ruler/cwe": 120,
    "ruler/fwe": 50,
    "ruler/qa": 32,
}


def default_wording(examples: Sequence[Example], answer_style: str | None, has_instruction: bool) -> Wording:
    """Return the defaults for these examples. `has_instruction` says that the task has a system or a question."""
    first = examples[0]
    benchmarks = {example.benchmark for example in examples}
    allowed = max(MAX_TOKENS[name] for name in benchmarks) if benchmarks <= MAX_TOKENS.keys() else None
    if first.frame:
        wording = FRAMED._replace(max_tokens=allowed or FRAMED.max_tokens)
    elif answer_style == "long" or (answer_style is None and allowed):
        wording = LONG._replace(max_tokens=allowed or LONG.max_tokens)
        is_chinese = bool(first.answers) and words.splitter_for(first.answers) is words.chinese
        if is_chinese:  # rouge_l reads only ASCII
            wording = wording._replace(metric="word_f1")
        if not has_instruction and not any(example.question.strip() for example in examples):
            wording = wording._replace(question=SUMMARIZE_IN_CHINESE if is_chinese else SUMMARIZE)
    else:
        wording = SHORT
    return wording._replace(metric=OFFICIAL) if first.benchmark in LEAD_WITH_OFFICIAL else wording
