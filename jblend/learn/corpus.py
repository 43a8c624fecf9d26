"""Unlabelled passages, and the prompts that calibration makes of them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from random import Random

from jblend.engine import Engine, InputProcessor
from jblend.errors import JblendError
from jblend.evaluation.tasks.task import Task
from jblend.host import files
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill
from jblend.text import sample
from jblend.text.prompt import Prompt, TokenPrompt

FEWEST_PASSAGES, PASSAGES_IN_A_PROMPT, QUESTIONS_ON_A_PROMPT = 8, 6, 4
SHORTEST_PASSAGE, LONGEST_PASSAGE, LONGEST_QUESTION = 200, 2000, 300  # characters
LONGEST_CONTEXT = 1400  # tokens of chunks
# Several layouts, so that what is learned is not that of one system prompt or one way to open an answer.
SYSTEMS = ("Answer from the documents.", None, "You answer questions briefly, using only the text that you are given.")
ASKINGS = (("Question: {}", 'The answer is "'), ("{}", ""), ("Question: {}", 'The answer is "'), ("{}", 'Answer: "'))
ASK = "Write one short question that the text above answers."


@dataclass(frozen=True)
class Passage:
    """Passages of one `source` are parts of one text, in its order."""

    text: str
    source: int
    questions: tuple[str, ...] = ()


def read_passages(paths: Sequence[Path], part: Sequence[float]) -> list[Passage]:
    """Task files give their questions, and never their answers. Other files are text. None means the sample."""
    asked: dict[tuple[str, object], list[str]] = defaultdict(list)
    for path in paths:
        if path.suffix.lower() in (".json", ".jsonl"):
            for example in Task(file=str(path), part=part).pool:
                for at, document in enumerate(example.documents):
                    mine = at in example.gold or not example.gold
                    asked[document, (path, example.source)] += [example.question[:LONGEST_QUESTION]] * mine
        else:
            paragraphs = re.split(r"\n\s*\n", files.read_text(path))
            for each in paragraphs[round(part[0] * len(paragraphs)) : round(part[1] * len(paragraphs))]:
                asked[each, path] += []
    if not paths:
        asked |= {(each, at // 3): [] for at, each in enumerate(sample.documents())}
    sources: dict[object, int] = {}
    passages = {
        text: Passage(text[:LONGEST_PASSAGE], sources.setdefault(source, len(sources)), tuple(questions))
        for (text, source), questions in asked.items()
        if len(text.strip()) >= SHORTEST_PASSAGE
    }
    if len(passages) < FEWEST_PASSAGES:
        raise JblendError(
            f"calibration needs {FEWEST_PASSAGES} different passages of at least {SHORTEST_PASSAGE} characters, with "
            f"blank lines between them, and found {len(passages)}"
        )
    return list(passages.values())


def split(passages: list[Passage]) -> tuple[list[Passage], list[Passage]]:
    """To learn from, and to hold out: the last quarter, moved back to the start of a source if that is near."""
    cut = len(passages) - max(len(passages) // 4, 3)
    start = next(at for at, each in enumerate(passages) if each.source == passages[cut].source)
    cut = start if start >= cut * 3 // 4 else cut
    return passages[:cut], passages[cut:]


def scenes(passages: list[Passage], engine: Engine, processor: InputProcessor) -> Iterator[list[TokenPrompt]]:
    """Without end, a few prompts over the same chunks: unrelated ones, a text cut in mid-sentence, or related ones."""
    random, written = Random(0), dict[str, tuple[str, ...]]()
    for number in count():
        if kind := ("", "cut", "", "related")[number % 4]:
            source = random.choice(passages).source
            near = [each for each in passages if each.source == source]
            first = random.randint(0, max(len(near) - PASSAGES_IN_A_PROMPT, 0))
            chosen = near[first : first + PASSAGES_IN_A_PROMPT]
            chosen = chosen if kind == "cut" else random.sample(chosen, len(chosen))
        else:
            chosen = random.sample(passages, min(PASSAGES_IN_A_PROMPT, len(passages)))
        room = min(LONGEST_CONTEXT, processor.limits.context // 3)
        while len(chosen) > 1 and sum(len(processor.tokenize_document(each.text)) for each in chosen) > room:
            chosen.pop()
        subjects = [each for each in chosen if each.questions] or chosen
        subjects = (random.sample(subjects, len(subjects)) * QUESTIONS_ON_A_PROMPT)[:QUESTIONS_ON_A_PROMPT]
        unasked = list({each.text: None for each in subjects if not each.questions and each.text not in written})
        written |= dict(zip(unasked, _questions(engine, processor, unasked, room), strict=True))
        system, size, prompts = random.choice(SYSTEMS), random.choice((48, 64, 96, 128)), []
        for subject, (form, opening) in zip(subjects, random.sample(ASKINGS, len(ASKINGS)), strict=True):
            question = form.format(random.choice(subject.questions or written[subject.text]))
            documents = [each.text for each in chosen]
            prompt = processor.tokenize(
                Prompt(system=system, documents=documents, question=question, answer_start=opening)
            )
            chunks = tuple(each[:room] for each in prompt.chunks)
            if kind == "cut":
                ids = tuple(chain(*chunks))
                chunks = tuple(ids[at : at + size] for at in range(0, len(ids), size))
            prompts.append(replace(prompt, chunks=chunks))
        yield prompts


def _questions(engine: Engine, processor: InputProcessor, texts: list[str], room: int) -> list[tuple[str, ...]]:
    """The model's own, for passages that came with none."""
    prompts = [processor.tokenize(Prompt(documents=[each], question=ASK, answer_start="Question:")) for each in texts]
    prompts = [replace(each, chunks=(each.chunks[0][:room],)) for each in prompts]
    return [
        (each.text.strip() + "?",) for each in engine.generate(prompts, Sampling(24, stop=("?", "\n")), FullPrefill())
    ]
