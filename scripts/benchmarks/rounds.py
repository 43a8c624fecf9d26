"""Measure a conversation whose every turn brings its own indexed documents."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jblend import Engine, Prompt, Sampling
from jblend.evaluation.comparison import Bootstrap
from jblend.evaluation.metrics import kl
from jblend.selectors import Calibrated, FullPrefill, Selector

TURNS = 6
TOKENS_A_TURN = 1000
FOLLOW_UPS_A_TURN = 3
ANSWER = Sampling(16)
Message = dict[str, Any]


class Turn(NamedTuple):
    """A user's message, and other questions about its documents."""

    message: Message
    follow_ups: list[str]


def index_turns(engine: Engine, squad: Path, scratch: Path) -> Iterator[Turn]:
    """Index the paragraphs of the file's second half, and yield them as turns of about `TOKENS_A_TURN` tokens."""
    articles = json.loads(squad.read_text(encoding="utf-8"))["data"]
    parts: list[Message] = []
    questions: list[str] = []
    tokens = 0
    for number, paragraph in enumerate(
        each for article in articles[len(articles) // 2 :] for each in article["paragraphs"]
    ):
        path = scratch / f"{number}.txt"
        path.write_text(paragraph["context"], encoding="utf-8")
        engine.index(path, digests=False)
        parts += [{"type": "text", "text": f"[{len(questions) + 1}] "}, {"type": "document", "id": path.name}]
        questions.append(paragraph["qas"][0]["question"])
        tokens += len(engine.input_processor.tokenize_document(paragraph["context"]))
        if tokens >= TOKENS_A_TURN:
            content = [*parts, {"type": "text", "text": questions[0]}]
            yield Turn({"role": "user", "content": content}, questions[1 : 1 + FOLLOW_UPS_A_TURN])
            parts, questions, tokens = [], [], 0


def measure(model: str, squad: Path, scratch: Path, conversations: int) -> Iterator[str]:
    """Yield the lines of the report."""
    engine = Engine.from_pretrained(model, store=scratch / "store", pages=2000)
    without_cache = Engine.from_pretrained(model, store=scratch / "store", prefix_cache=False)
    all_turns = index_turns(engine, squad, scratch)
    follow_up_kls = []
    for _ in range(conversations):
        turns = [next(all_turns) for _ in range(TURNS)]
        history: list[Message] = []
        for number, turn in enumerate(turns, 1):
            prompt = Prompt.from_messages([*history, turn.message])
            full_answer, full_rows = _answer_and_rows(engine, prompt, FullPrefill())
            answer, rows = _answer_and_rows(engine, prompt, Calibrated())
            is_same = answer == without_cache.generate(prompt, ANSWER).text
            yield f"turn {number}: {rows} rows, {rows / full_rows:.2f} of {full_rows}; same with no cache: {is_same}"
            history += [turn.message, {"role": "assistant", "content": full_answer}]
        follow_up_kls += [_follow_up(engine, history, question) for turn in turns for question in turn.follow_ups]

    bootstrap = Bootstrap(len(follow_up_kls))
    for name, kls in zip(("rounds", "one round", "no recompute"), np.array(follow_up_kls).T, strict=True):
        mean = bootstrap.quotient(kls, np.ones(len(kls)))
        yield f"KL of {len(kls)} follow-ups, {name}: {mean.value:.3f} ({mean.low:.3f}, {mean.high:.3f})"


def _answer_and_rows(engine: Engine, prompt: Any, selector: Selector) -> tuple[str, int]:
    """Return the answer, and the rows that went through the model before it: the probe's and any encoding's too."""

    def rows_so_far() -> int:
        stats = engine.stats
        return stats.prefill_tokens + stats.recomputed_tokens + stats.probed_tokens + stats.encoded_tokens

    before = rows_so_far()
    return engine.generate(prompt, ANSWER, selector).text, rows_so_far() - before


def _follow_up(engine: Engine, history: list[Message], question: str) -> list[float]:
    """Return the KL from full prefill by rounds, in one round, and with nothing recomputed."""
    messages = [*history, {"role": "user", "content": question}]
    prompt = Prompt.from_messages(messages)
    answer = engine.generate(prompt, ANSWER, FullPrefill()).token_ids
    full = engine.score(prompt, answer, FullPrefill())
    one_round = Prompt.from_messages(messages, one_round=True)
    blends = [(prompt, Calibrated()), (one_round, Calibrated()), (prompt, Calibrated(0))]
    return [kl(full, engine.score(each, answer, selector)) for each, selector in blends]
