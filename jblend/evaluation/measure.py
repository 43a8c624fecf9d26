"""Run every method on one example, and measure each against full prefill."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jblend.engine import Engine, Handle, InputProcessor
from jblend.errors import EngineDeadError, JblendError
from jblend.evaluation import metrics
from jblend.evaluation.methods import Method
from jblend.evaluation.official import official_score
from jblend.evaluation.tasks.example import Example
from jblend.evaluation.tasks.task import Task
from jblend.messages.request import Request
from jblend.text.prompt import TokenIds, TokenPrompt


class Failure(NamedTuple):
    """Why a method has no result on an example."""

    error: str


class Evaluator:
    """Measures a sweep's methods with one engine.

    An example's blends are one batch, which holds nothing else. So its row is the same to the bit in any run
    of the same methods.
    """

    def __init__(self, engine: Engine, methods: Sequence[Method]) -> None:
        """`methods` starts with full prefill. The engine must have been made with the preambles of the others."""
        self._engine = engine
        processor = engine.input_processor
        self._processors = {
            method.preamble: processor if method.preamble is None else processor.with_preamble(method.preamble)
            for method in methods
        }

    def measure(self, task: Task, index: int, methods: Sequence[Method], timed: bool) -> dict[str, Any]:
        """Return the fields of a row that describe one example and its results. If `timed`, requests run alone.

        `methods` are full prefill and then any of the sweep's others.
        Each request answers, and then scores two continuations: full prefill's answer, and the gold one.
        """
        processor = self._engine.input_processor
        example = task.chosen[index]
        row: dict[str, Any] = {"id": example.id, "question": example.question, "answers": list(example.answers)}
        row["prompt_tokens"] = None
        try:
            prompt = task.prompt(index, processor)
            row["prompt_tokens"] = len(prompt.ids)
            gold_ids = _tokenize_gold(task, example, processor)
            (full,) = self._run_methods(methods[:1], task, prompt, (None, gold_ids), timed)
            if isinstance(full, Failure):
                raise JblendError(full.error)
        except EngineDeadError:
            raise
        except JblendError as error:  # without full prefill there is nothing to compare with
            return row | {"results": [_failed_result(method, str(error)) for method in methods]}

        full_answer_ids = tuple(full.result().token_ids)
        blends = self._run_methods(methods[1:], task, prompt, (full_answer_ids, gold_ids), timed)
        results = []
        for method, outcome in zip(methods, [full, *blends], strict=True):
            if isinstance(outcome, Failure):
                results.append(_failed_result(method, outcome.error))
            else:
                results.append(self._result(method, outcome, full, example.answers, timed))
        if task.lead_metric == metrics.OFFICIAL:
            for result in results:
                result[metrics.OFFICIAL] = None if result["error"] else official_score(result["answer"], example)
        return row | {"results": results}

    def _run_methods(
        self,
        methods: Sequence[Method],
        task: Task,
        prompt: TokenPrompt,
        continuations: tuple[TokenIds | None, ...],
        timed: bool,
    ) -> list[Handle | Failure]:
        """Run a request for each method: as one batch, or one by one if `timed`."""
        outcomes: dict[int, Handle | Failure] = {}
        requests: dict[int, Request] = {}
        for index, method in enumerate(methods):
            processor = self._processors[method.preamble]
            # The published methods count only the question's own words. Ours was fitted on all after the documents.
            own_prompt = replace(prompt, question_span=None) if method.selector.needs().calibrated else prompt
            try:
                requests[index] = processor.make_request(own_prompt, task.sampling, method.parts, continuations)
            except JblendError as error:
                outcomes[index] = Failure(str(error))

        batches = [[index] for index in requests] if timed else [list(requests)]
        for batch in batches:
            try:
                handles = self._run_batch([requests[index] for index in batch], timed)
            except EngineDeadError:
                raise
            except JblendError as error:  # the device refused the work
                outcomes |= dict.fromkeys(batch, Failure(str(error)))
            else:
                for index, handle in zip(batch, handles, strict=True):
                    outcomes[index] = Failure(handle.error) if handle.error else handle
        return [outcomes[index] for index in range(len(methods))]

    def _run_batch(self, requests: list[Request], timed: bool) -> list[Handle]:
        """Encode the chunks and then run the requests, so that no time and no batch depends on what was cached."""
        engine = self._engine
        blends = [request for request in requests if request.chunks]
        engine.run_requests([replace(request, encode_only=True, continuations=()) for request in blends])
        compiles_before = engine.stats.compiles
        handles = engine.run_requests(requests)
        if timed and engine.stats.compiles > compiles_before:  # the time would be the compiler's
            handles = engine.run_requests(requests)
        return handles

    def _result(
        self, method: Method, handle: Handle, full: Handle, gold_answers: Sequence[str], timed: bool
    ) -> dict[str, Any]:
        """Compute every metric of a request that succeeded. `full` is full prefill's request."""
        completion = handle.result()
        request = handle.request
        full_answer_logprobs, gold_logprobs = handle.continuation_logprobs()
        gold_ids = request.continuations[1] or completion.token_ids  # an empty one stands for the answer itself
        had_to_encode = "encode" in completion.blend.times or "digest" in completion.blend.times
        config = self._engine.input_processor.config
        values = metrics.answer_metrics(completion.text, gold_answers) | {
            "kl": metrics.kl(full.continuation_logprobs()[0], full_answer_logprobs),
            "same_answer": float(completion.text == full.text),
            "gold_logprob": float(gold_logprobs[np.arange(len(gold_ids)), gold_ids].sum(dtype=np.float64)),
            "first_token_seconds": completion.ttft if timed and not had_to_encode else None,
            "compute_share": metrics.compute_share(config, request, completion.blend.recomputed),
        }
        for name, value in values.items():
            if value is not None and not math.isfinite(value):
                return _failed_result(method, f"{name} is not finite")
        return method.key._asdict() | {"answer": completion.text} | values | {"error": None}


def _tokenize_gold(task: Task, example: Example, processor: InputProcessor) -> TokenIds:
    """Return the ids of the first answer as the model would write it next, or of all where all are asked for."""
    assert processor.tokenizer is not None
    return processor.tokenizer.plain(task.gold_replies(example)[0])


def _failed_result(method: Method, error: str) -> dict[str, Any]:
    return method.key._asdict() | {"answer": None} | dict.fromkeys(metrics.ALL_METRICS) | {"error": error}
