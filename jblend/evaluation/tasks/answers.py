"""Check that a task has gold answers, and that its defaults leave a model room to give them."""

import logging

from jblend.errors import JblendError
from jblend.evaluation import words
from jblend.evaluation.tasks.task import Task
from jblend.evaluation.tasks.wording import SHORT
from jblend.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MOST_HAN_PER_TOKEN = 2  # on average, in the vocabularies that are best at Chinese


def check_answers(task: Task) -> None:
    """Refuse a question without an answer, and a task most of whose answers plainly exceed the short default.

    This needs no model, so it counts words. `warn_of_cut_answers` counts tokens.
    """
    for example in task.chosen:
        if not example.answers:
            raise JblendError(f"the question {example.id} of {task.origin} has no answer to compare with")
    if task.max_tokens or task.answer_style or task.wording.max_tokens != SHORT.max_tokens:
        return
    too_long = sum(min(map(_fewest_tokens, task.gold_replies(example))) > SHORT.max_tokens for example in task.chosen)
    if 2 * too_long > len(task.chosen):
        raise JblendError(
            f"the gold answers of {too_long:,} of its {len(task.chosen):,} questions are longer than the default "
            f'max_tokens of {SHORT.max_tokens}; set answer_style = "long", or set max_tokens'
        )


def warn_of_cut_answers(task: Task, tokenizer: Tokenizer) -> None:
    """Say for how many questions the default `max_tokens` or `stop` would cut every right reply."""
    wording = task.wording
    replies_by_question = [task.gold_replies(example) for example in task.chosen]
    causes = {}
    if task.max_tokens is None:
        causes[f"are longer than the default max_tokens of {wording.max_tokens}; set max_tokens"] = sum(
            all(len(tokenizer.plain(reply)) > wording.max_tokens for reply in replies)
            for replies in replies_by_question
        )
    if task.stop is None and wording.stop:
        causes['hold a quotation mark, which is the default stop; set stop, or answer_style = "long"'] = sum(
            all(wording.stop[0] in reply for reply in replies) for replies in replies_by_question
        )
    for cause, count in causes.items():
        if count:
            log.warning("%s: the gold answers of %d of %d questions %s", task.name, count, len(task.chosen), cause)


def _fewest_tokens(text: str) -> int:
    return max(len(text.split()), len(words.HAN.findall(text)) // MOST_HAN_PER_TOKEN)
