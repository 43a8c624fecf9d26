"""Run every method on one example."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jblend.engine import InputProcessor
from jblend.errors import EngineDeadError, JblendError
from jblend.evaluation import metrics
from jblend.evaluation.methods import Method, Preamble
from jblend.evaluation.rows import METRICS
from jblend.evaluation.tasks.task import Task
from jblend.messages.request import Request
from jblend.scheduler import sequence
from jblend.scheduler.loop import Loop
from jblend.scheduler.results import completion
from jblend.text.prompt import TokenIds, TokenPrompt

Outcome = tuple[sequence.Sequence, bool] | str  # an ended request and whether its time counts, or an error


class Bench:
    """An example's blends are one batch, which holds nothing else. So its row is the same to the bit in any run."""

    def __init__(self, processors: dict[Preamble | None, InputProcessor], loop: Loop) -> None:
        """The intakes differ only in their preambles."""
        self._processors, self._loop = processors, loop

    def measure(self, task: Task, index: int, methods: Sequence[Method], timed: bool) -> dict[str, Any]:
        """`methods` starts with full prefill. If `timed`, each request has the engine to itself."""
        processor, example = self._processors[None], task.chosen[index]
        row: dict[str, Any] = {"id": example.id, "question": example.question, "answers": list(example.answers)}
        row["prompt_tokens"] = None
        try:
            prompt = task.prompt(index, processor)
            row["prompt_tokens"], gold = len(prompt.ids), _gold(task, example.answers, processor)
            (full,) = self._run(prompt, task, methods[:1], (None, gold), timed)
            if isinstance(full, str):
                raise JblendError(full)
        except EngineDeadError:
            raise
        except JblendError as error:
            return row | {"results": [_failed(each, str(error)) for each in methods]}
        blends = self._run(prompt, task, methods[1:], (tuple(full[0].answer), gold), timed)
        results = [
            _failed(method, each) if isinstance(each, str) else self._result(method, *each, full[0], example.answers)
            for method, each in zip(methods, [full, *blends], strict=True)
        ]
        return row | {"results": results}

    def _run(
        self,
        prompt: TokenPrompt,
        task: Task,
        methods: Sequence[Method],
        forced: tuple[TokenIds | None, ...],
        timed: bool,
    ) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        requests: dict[int, Request] = {}
        for at, method in enumerate(methods):
            try:
                requests[at] = self._processors[method.preamble].make_request(
                    prompt, task.sampling, method.selector, forced
                )
            except JblendError as error:
                outcomes[at] = str(error)
        for batch in [[at] for at in requests] if timed else [list(requests)]:
            try:
                ended = self._finish([requests[at] for at in batch], timed)
                outcomes |= dict(zip(batch, ended, strict=True))
            except EngineDeadError:
                raise
            except JblendError as error:  # the device refused the work
                outcomes |= dict.fromkeys(batch, str(error))
        return [outcomes[at] for at in range(len(methods))]

    def _finish(self, requests: list[Request], timed: bool) -> list[Outcome]:
        """Chunks are encoded first, so that neither a time nor the batch's shape depends on what was cached."""
        loop = self._loop
        loop.finish(
            [replace(each, encode_only=True, continuations=()) for each in requests if each.chunks], loop.clock.now()
        )
        compiles = loop.backend.counts["compiles"]
        ended = loop.finish(requests, loop.clock.now())
        if timed and loop.backend.counts["compiles"] > compiles:
            ended = loop.finish(requests, loop.clock.now())
        return [each.error or (each, timed and not {"encode", "digest"} & set(each.times)) for each in ended]

    def _result(
        self, method: Method, ended: sequence.Sequence, timed: bool, full: sequence.Sequence, answers: Sequence[str]
    ) -> dict[str, Any]:
        done, (scored, gold) = completion(ended), map(np.concatenate, ended.distributions)
        measured = {name: metric(done.text, answers) for name, metric in metrics.OF_ANSWERS.items()} | {
            "kl": metrics.kl(np.concatenate(full.distributions[0]), scored),
            "same_answer": float(done.text == full.text),
            "gold_logprob": float(gold[np.arange(len(gold)), ended.forced].sum(dtype=np.float64)),
            "first_token_seconds": done.ttft if timed else None,
            "compute_share": metrics.compute_share(self._processors[None].config, ended.request, done.blend.recomputed),
        }
        if unusable := [name for name, value in measured.items() if value is not None and not math.isfinite(value)]:
            return _failed(method, f"{unusable[0]} is not finite")
        return method.names | {"answer": done.text} | measured | {"error": None}


def _gold(task: Task, answers: Sequence[str], processor: InputProcessor) -> TokenIds:
    """The first answer as the model would write it next, or all of them where all are asked for."""
    assert processor.tokenizer is not None
    answers = [each.strip() for each in answers if each.strip()]
    space = " " if task.answer_start[-1:].isalnum() or task.answer_start.endswith(":") else ""
    return processor.tokenizer.plain(space + (", ".join(answers) if task.metric == "string_match" else answers[0]))


def _failed(method: Method, error: str) -> dict[str, Any]:
    return method.names | {"answer": None} | dict.fromkeys(METRICS) | {"error": error}
