"""`jblend generate`."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jblend import Engine, JblendError, Prompt, Sampling, errors
from jblend.cli import options
from jblend.cli.terminal import show
from jblend.engine import Handle, in_order
from jblend.errors import EngineDeadError
from jblend.host import files
from jblend.messages.completion import as_record
from jblend.selectors.named import selector_by_name

log = logging.getLogger(__name__)

PROMPT, SAMPLING = ([each.name for each in fields(kind)] for kind in (Prompt, Sampling))
TRACED = 10_000  # iterations, unless the `trace` setting says otherwise


def generate(
    file: Annotated[
        Path, Argument(metavar="FILE.jsonl", help='A request a line: {"question": ..., "documents": [...]}')
    ],
    model: options.Model = options.EVERYDAY_MODEL,
    output: Annotated[Path | None, Option("--output", "-o", help="A new file, in place of standard output.")] = None,
    store: options.Store = None,
    selector: options.Selector = "default",
    ratio: options.Ratio = 0.15,
    max_tokens: Annotated[int, Option(help="The longest answer, where a line does not say.")] = 128,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    trace: Annotated[Path | None, Option(help="Write the last iterations: .jsonl, or .json for Perfetto.")] = None,
) -> None:
    """Answer a file of requests as one batch, a JSON line each, in their order."""
    selector_by_name(selector, ratio), Sampling(max_tokens)  # a bad option is not every line's fault
    defaults, lines = {"selector": selector, "ratio": ratio, "max_tokens": max_tokens}, files.read_lines(file)
    if not (first := list(islice(lines, 1))):
        raise JblendError(f"{file} holds no requests")
    paths = [os.path.realpath(each) for each in (output, trace) if each]
    for path in paths:
        if os.path.exists(path) or not os.access(os.path.dirname(path), os.W_OK) or paths.count(path) > 1:
            raise JblendError(f"{path} must be a new file of its own, in a folder that can be written to")
    settings: dict[str, Any] = {"dtype": dtype, "store": store} | options.settings(setting)
    if trace:
        settings["trace"] = settings.get("trace") or TRACED
    engine = Engine.from_pretrained(model, **settings)
    count = failed = 0
    with ExitStack() as stack:
        if trace:
            stack.callback(engine.trace.write_jsonl if trace.suffix == ".jsonl" else engine.trace.write_perfetto, trace)
        out = stack.enter_context(files.writing(output, "x")) if output else None
        for count, (head, done) in enumerate(in_order(engine, _submit(engine, chain(first, lines), defaults)), 1):
            record = {"error": str(done)} if isinstance(done, JblendError) else as_record(done, scores=False)
            line = json.dumps({"version": 1} | head | record)
            print(line, file=out, flush=True) if out else show(line)
            if record["error"]:
                failed += 1
                log.warning("%s, line %d: %s", file, head["line"], record["error"])
            if sys.stderr.isatty() or count < 10 or count % 10 ** (len(str(count)) - 1) == 0:
                log.info("%d done, up to line %d; %d running", count, head["line"], engine.stats.running)
    if failed:
        raise JblendError(f"{failed:,} of {count:,} requests failed; their lines in the output say why")


def _submit(
    engine: Engine, lines: Iterator[tuple[int, str]], defaults: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], Handle | JblendError]]:
    for number, line in lines:
        head: dict[str, Any] = {"line": number}
        try:
            given = {name: value for name, value in files.parse_object(line).items() if value is not None}
            if "id" in given:
                head["id"] = (
                    given["id"] if isinstance(given["id"], str) else errors.require_int("id", given["id"], -(2**63))
                )
            errors.require_known("field", given, ("id", *PROMPT, *SAMPLING, "selector", "ratio", "adapter"))
            given = defaults | given
            prompt = errors.build(Prompt, "the prompt", {name: given[name] for name in PROMPT if name in given})
            sampling = Sampling(**{name: given[name] for name in SAMPLING if name in given})
            selector = selector_by_name(given["selector"], given["ratio"])
            yield head, engine.submit(prompt, sampling, selector, adapter=given.get("adapter"))
        except EngineDeadError:
            raise
        except JblendError as error:
            yield head, error
