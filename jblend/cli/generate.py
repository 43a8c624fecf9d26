"""`jblend generate`: offline batch inference, from JSON Lines to JSON Lines."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jblend import ChatPrompt, Engine, JblendError, Prompt, Sampling, errors
from jblend.cli import options
from jblend.cli.terminal import show
from jblend.engine import Handle, in_order
from jblend.errors import EngineDeadError
from jblend.hooks import AnyMethod, Method
from jblend.host import files
from jblend.lookup import at_ratio, find_method
from jblend.messages.completion import as_record
from jblend.selectors.named import selector_by_name

log = logging.getLogger(__name__)

PROMPT_FIELDS = [field.name for field in fields(Prompt)]
SAMPLING_FIELDS = [field.name for field in fields(Sampling)]
CHAT_FIELDS = [field.name for field in fields(ChatPrompt)]
ANY_PROMPTS_FIELDS = list(dict.fromkeys(PROMPT_FIELDS + CHAT_FIELDS))
LINE_FIELDS = ("id", *ANY_PROMPTS_FIELDS, *SAMPLING_FIELDS, "selector", "ratio", "adapter")
DEFAULT_TRACED_ITERATIONS = 10_000


def generate(
    file: Annotated[
        Path,
        Argument(
            metavar="FILE.jsonl", help='A request a line: {"question": ..., "documents": [...]}, or {"messages": [...]}'
        ),
    ],
    model: options.Model = options.EVERYDAY_MODEL,
    output: Annotated[Path | None, Option("--output", "-o", help="A new file, in place of standard output.")] = None,
    store: options.Store = None,
    selector: options.Method = "default",
    ratio: options.Ratio = 0.15,
    max_tokens: Annotated[int, Option(help="The longest answer, where a line does not say.")] = 128,
    encoding: options.Encoding = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    trace: Annotated[Path | None, Option(help="Write the last iterations: .jsonl, or .json for Perfetto.")] = None,
) -> None:
    """Answer a file of requests as one batch, a JSON line each, in their order."""
    # Check the options now, or every line would be blamed for a bad one.
    method = find_method(selector, ratio)
    Sampling(max_tokens)
    defaults = {"selector": method, "ratio": ratio, "max_tokens": max_tokens}
    lines = files.read_lines(file, encoding)
    first_line = next(lines, None)
    if first_line is None:
        raise JblendError(f"{file} holds no requests")
    _check_new_files(output, trace)
    settings: dict[str, Any] = {"dtype": dtype, "store": store} | options.settings(setting)
    if trace:
        settings["trace"] = settings.get("trace") or DEFAULT_TRACED_ITERATIONS
    engine = Engine.from_pretrained(model, **settings)

    finished = 0
    failed = 0
    with ExitStack() as stack:
        if trace:  # it is written however the block ends
            stack.callback(engine.trace.write_jsonl if trace.suffix == ".jsonl" else engine.trace.write_perfetto, trace)
        output_file = stack.enter_context(files.writing(output, "x")) if output else None
        for label, outcome in in_order(engine, _submit_lines(engine, chain([first_line], lines), defaults)):
            record = {"error": str(outcome)} if isinstance(outcome, JblendError) else as_record(outcome, scores=False)
            line = json.dumps({"version": 1} | label | record)
            if output_file:
                print(line, file=output_file, flush=True)
            else:
                show(line)
            finished += 1
            if record["error"]:
                failed += 1
                log.warning("%s, line %d: %s", file, label["line"], record["error"])
            is_round_number = len(str(finished).rstrip("0")) == 1  # 1, 2, ..., 10, 20, ..., 100, 200, ...
            if sys.stderr.isatty() or is_round_number:
                log.info("%d done, up to line %d; %d running", finished, label["line"], engine.stats.running)
    if failed:
        raise JblendError(f"{failed:,} of {finished:,} requests failed; their lines in the output say why")


def _check_new_files(*paths: Path | None) -> None:
    """Refuse paths that exist, cannot be created, or lead to the same file."""
    real_paths = [os.path.realpath(path) for path in paths if path]
    for path in real_paths:
        if os.path.exists(path) or not os.access(os.path.dirname(path), os.W_OK) or real_paths.count(path) > 1:
            raise JblendError(f"{path} must be a new file of its own, in a folder that can be written to")


def _prompt_of(values: dict[str, Any]) -> Prompt | ChatPrompt:
    """Make a line's prompt, of its `messages` or else of its `question`."""
    has_messages = "messages" in values
    for name in values:
        if name not in (CHAT_FIELDS if has_messages else PROMPT_FIELDS):
            raise JblendError(f"{name} does not go with messages" if has_messages else f"{name} needs messages")
    return ChatPrompt(**values) if has_messages else errors.build(Prompt, "the prompt", values)


def _submit_lines(
    engine: Engine, lines: Iterator[tuple[int, str]], defaults: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], Handle | JblendError]]:
    """Submit a line at a time, and yield its label (number and any id) with its handle or the error that refused it."""
    for line_number, line in lines:
        label: dict[str, Any] = {"line": line_number}
        try:
            given = files.parse_object(line).items()
            values = {name: files.whole_float_as_int(value) for name, value in given if value is not None}
            if "id" in values:
                id = values["id"]
                label["id"] = id if isinstance(id, str) else errors.require_int("id", id, -(2**63))
            errors.require_known("field", values, LINE_FIELDS)
            values = defaults | values
            prompt = _prompt_of({name: values[name] for name in ANY_PROMPTS_FIELDS if name in values})
            sampling = Sampling(**{name: values[name] for name in SAMPLING_FIELDS if name in values})
            if isinstance(values["selector"], Method):
                method: AnyMethod = at_ratio(values["selector"], values["ratio"])
            else:  # a line names only built-in selectors, so that a file of requests runs no code
                method = selector_by_name(values["selector"], values["ratio"])
            yield label, engine.submit(prompt, sampling, method, adapter=values.get("adapter"))
        except EngineDeadError:
            raise
        except JblendError as error:
            yield label, error
