"""The measurements behind the store's figures in docs/performance.md. Each of `PARTS` yields lines to print."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import numpy as np

from jblend.diagnostics import speed
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.evaluation import metrics
from jblend.evaluation.comparison import Bootstrap
from jblend.evaluation.configuration import read_sweep
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill, QCFuse, Selector
from jblend.store import entry
from jblend.store.folder import Folder, chunk_name
from jblend.text import sample
from jblend.text.prompt import Prompt, TokenPrompt


@dataclass(frozen=True)
class Setup:
    """The command line's options."""

    model: str
    scratch: Path  # an empty folder on the disk to measure
    repeats: int
    squad: Path | None
    questions: int

    def load_engine(self, store: str = "store", **settings: Any) -> Engine:
        return Engine.from_pretrained(self.model, store=self.scratch / store, max_batched_tokens=256, **settings)


def disk(setup: Setup) -> Iterator[str]:
    """Time the first token with its chunks on the device, and with them in files that the page cache has dropped."""
    engine = setup.load_engine(prefix_cache=False)

    def leave_only_on_disk(prompt: TokenPrompt) -> None:
        _drop_from_memory(engine, None, prompt)
        for path in _chunk_files(setup.scratch):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    cases = {"memory": _first_token_case(engine, None), "disk": _first_token_case(engine, None, leave_only_on_disk)}
    timings = speed.time_in_turns(cases, setup.repeats)
    from_memory, from_disk = (timings[name]["first_token"] for name in cases)
    megabytes = _stored_bytes(setup.scratch) / 1e6
    yield f"first token from disk, as a multiple of that from memory: {from_disk / from_memory:.2f}"
    yield f"loading that prompt's KV: {megabytes:.0f} MB in {timings['disk']['load']:.2f} s"


def throttled(setup: Setup) -> Iterator[str]:
    """Measure how well loading overlaps with computing, over one shared link that makes the two take equally long."""
    engine = setup.load_engine(prefix_cache=False, store_deadline=600)
    selector = QCFuse(0.15)
    engine.warmup([selector])  # the size of a step depends on what has arrived
    cases = {"computing": _first_token_case(engine, selector)}
    compute_seconds = speed.time_in_turns(cases, setup.repeats)["computing"]["first_token"]
    prompt = next(speed.Workload().prompts(engine))
    folder = engine._store_folder()
    headers = [folder.reader(key).tensors for key, _ in folder.chunks()]
    kv_bytes = sum(header[name].stop - header[name].start for header in headers for name in entry.KV)
    seconds_per_byte = compute_seconds / kv_bytes
    link = threading.Lock()
    unthrottled_read = folder.file_system.read

    def throttled_read(*arguments: Any) -> bytes:
        with link:
            started = perf_counter()
            data = unthrottled_read(*arguments)
            sleep(max(0, started + len(data) * seconds_per_byte - perf_counter()))
        return data

    def only_load() -> speed.Timing:
        _drop_from_memory(engine, selector, prompt)
        return {"first_token": _seconds(lambda: engine.add_documents(prompt.chunks, selector))}

    vars(folder.file_system)["read"] = throttled_read
    cases["loading"] = only_load
    cases["both"] = _first_token_case(engine, selector, partial(_drop_from_memory, engine, selector))
    computing, loading, both = (timing["first_token"] for timing in speed.time_in_turns(cases, setup.repeats).values())
    bandwidth = f"{1e-6 / seconds_per_byte:.0f} MB/s"
    yield f"at {bandwidth}: computing {computing:.2f} s, loading {loading:.2f} s, both {both:.2f} s"
    yield f"{both / max(computing, loading):.2f} times the longer"


def bits(setup: Setup) -> Iterator[str]:
    """Measure the default selector's KL to full prefill on the same questions, with KV stored in 16 and in 8 bits."""
    if setup.squad is None:
        raise JblendError("this part needs --squad FILE")
    task_table = {"file": str(setup.squad), "part": [0.5, 0.625], "examples": setup.questions, "max_tokens": 16}
    (task,) = read_sweep({"models": [setup.model], "tasks": [task_table]}).tasks
    engine_16 = setup.load_engine("float16", store_dtype="float16")
    engine_8 = setup.load_engine("int8", store_dtype="int8")
    kls = []
    for index in range(len(task.chosen)):
        prompt = task.prompt(index, engine_16.input_processor)
        answer = engine_16.generate(prompt, task.sampling, FullPrefill()).token_ids
        exact = engine_16.score(prompt, answer, FullPrefill())
        kls.append([metrics.kl(exact, engine.score(prompt, answer)) for engine in (engine_16, engine_8)])
    engine_16.flush()
    engine_8.flush()
    kl_16, kl_8 = np.transpose(kls)
    times, low, high = Bootstrap(len(kls)).quotient(kl_8, kl_16)
    yield f"bytes: {_stored_bytes(setup.scratch / 'int8') / _stored_bytes(setup.scratch / 'float16'):.1%} of 16 bits'"
    yield f"KL: {kl_16.mean():.5f} in 16 bits, {kl_8.mean():.5f} in 8: {times:.3f} times ({low:.3f} to {high:.3f})"


def indexing(setup: Setup) -> Iterator[str]:
    """Time indexing, from files to a synced store, against a batch of full prefills behind a prefix-cached preamble."""
    engine = setup.load_engine()
    processor = engine.input_processor
    serial_numbers = count(100)
    corpus = setup.scratch / "corpus"
    corpus.mkdir()

    def unseen_documents() -> list[str]:
        serial_number = next(serial_numbers)
        return [f"{serial_number} {document}" for document in sample.documents()]

    def index() -> speed.Timing:
        for number, text in enumerate(unseen_documents()):
            (corpus / f"{number}.txt").write_text(text, "utf-8")
        indexed = engine.index(corpus, digests=False)
        return {"rate": indexed.tokens / indexed.seconds}

    def prefill() -> speed.Timing:
        chunks = list(map(processor.tokenize_document, unseen_documents()))
        started = perf_counter()
        engine.generate([Prompt.from_ids(processor.preamble, (), ids) for ids in chunks], Sampling(1))
        return {"rate": sum(map(len, chunks)) / (perf_counter() - started)}

    timings = speed.time_in_turns({"index": index, "prefill": prefill}, setup.repeats)
    ours, full = (timing["rate"] for timing in timings.values())
    yield f"indexing without digests: {ours:.0f} tokens/s, {ours / full:.2f} times full prefill's rate on that text"


def scale(setup: Setup) -> Iterator[str]:
    """Time each operation on stores with a quota, of 1,000 and of 100,000 tiny entries. No model is loaded."""
    arrays = {"ids": np.ones(1, np.int32)} | dict.fromkeys(entry.KV, np.ones((1, 1, 1, 1), np.float32))
    rng = np.random.default_rng(0)

    def key_of(number: object) -> bytes:
        return hashlib.sha256(str(number).encode()).digest()

    def make_case(entries: int) -> speed.Case:
        url = str(setup.scratch / str(entries))
        folder = Folder.open(url, limit=2**40)
        for key in map(key_of, range(entries)):
            path = Path(url, chunk_name(key))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(entry.serialize(key, arrays, {}))
        folder.create()
        folder.catalog.relist()

        def run() -> speed.Timing:
            present = key_of(rng.integers(entries))
            absent = key_of(-1 - rng.integers(2**40))
            operations = {
                "open": lambda: Folder.open(url),
                "hit": lambda: folder.reader(present).read(entry.KV),
                "miss": lambda: folder.holds(absent, None),
                "mark as used": lambda: folder.catalog.touch([chunk_name(present)]),
                "write": lambda: folder.put(present, entry.serialize(present, arrays, {})),
            }
            return {name: _seconds(operation) for name, operation in operations.items()}

        return run

    timings = speed.time_in_turns({"small": make_case(1000), "large": make_case(100_000)}, 100 * setup.repeats)
    for name, small in timings["small"].items():
        large = timings["large"][name]
        yield f"{name}: {small * 1e3:.2f} ms at 1,000, {large * 1e3:.2f} at 100,000: {large / small:.2f} times"


def _first_token_case(
    engine: Engine, selector: Selector | None, prepare: Callable[[TokenPrompt], None] = lambda _: None
) -> speed.Case:
    """Return a case that stores a prompt's chunks, calls `prepare` with the prompt, and times its first token."""
    prompts = speed.Workload().prompts(engine)

    def run() -> speed.Timing:
        prompt = next(prompts)
        engine.add_documents(prompt.chunks, selector)
        prepare(prompt)
        completion = engine.generate(prompt, Sampling(1), selector)
        assert completion.ttft is not None and not completion.usage.encoded
        return completion.blend.times | {"first_token": completion.ttft}

    return run


def _drop_from_memory(engine: Engine, selector: Selector | None, prompt: TokenPrompt) -> None:
    """Make the engine forget the prompt's chunks, so that it must load them from the store."""
    assert engine._loop.loader is not None
    request = engine.input_processor.make_request(prompt, Sampling(1), selector)
    engine._loop.loader.forget(engine._loop.state, request.keys)


def _chunk_files(folder: Path) -> Iterator[Path]:
    return folder.rglob("chunks/*/*.safetensors")


def _stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in _chunk_files(folder))


def _seconds(operation: Callable[[], object]) -> float:
    started = perf_counter()
    operation()
    return perf_counter() - started


PARTS = {part.__name__: part for part in (disk, throttled, bits, indexing, scale)}
