"""The measurements behind the store's figures in docs/performance.md. Each yields lines to print."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
    model: str
    scratch: Path  # an empty folder on the disk to measure
    repeats: int
    squad: Path | None
    questions: int

    def engine(self, name: str = "store", **settings: Any) -> Engine:
        return Engine.from_pretrained(self.model, store=self.scratch / name, max_batched_tokens=256, **settings)


def disk(setup: Setup) -> Iterator[str]:
    """The default selector, with its chunks on the device, and in files that the page cache has dropped."""
    engine = setup.engine(prefix_cache=False)

    def drop(prompt: TokenPrompt) -> None:
        _forget(engine, prompt, None)
        for path in _files(setup.scratch):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    cases = {"memory": _first_token(engine, None, lambda _: None), "disk": _first_token(engine, None, drop)}
    timed = speed.alternate(cases, setup.repeats)
    memory, stored = (timed[name]["first_token"] for name in cases)
    yield f"from memory {memory:.2f} s, from disk {stored:.2f} s: {stored / memory:.2f} times"
    yield f"{_size(setup.scratch) / 1e6:.0f} MB were read in {timed['disk']['load']:.2f} s"


def throttled(setup: Setup) -> Iterator[str]:
    """All reads share one link, set so that the chunks take as long to load as the first token takes from memory."""
    engine, selector = setup.engine(prefix_cache=False, store_deadline=600), QCFuse(0.15)
    engine.warmup([selector])  # the size of a step depends on what has arrived
    cases = {"computing": _first_token(engine, selector, lambda _: None)}
    pace = speed.alternate(cases, setup.repeats)["computing"]["first_token"]
    prompt, place, link = next(speed.Workload().prompts(engine)), engine._folder.place, threading.Lock()
    shapes = [engine._folder.reader(key).tensors for key, _ in engine._folder.chunks()]
    pace /= sum(each[name].stop - each[name].start for each in shapes for name in entry.KV)
    read = place.read

    def slowly(*where: Any) -> bytes:
        with link:
            started, data = perf_counter(), read(*where)
            sleep(max(0, started + len(data) * pace - perf_counter()))
        return data

    def loading() -> speed.Timing:
        _forget(engine, prompt, selector)
        started = perf_counter()
        engine.add_documents(prompt.chunks, selector)
        return {"first_token": perf_counter() - started}

    vars(place)["read"] = slowly
    cases |= {"loading": loading, "both": _first_token(engine, selector, lambda it: _forget(engine, it, selector))}
    computing, loaded, both = (each["first_token"] for each in speed.alternate(cases, setup.repeats).values())
    yield f"at {1e-6 / pace:.0f} MB/s: computing {computing:.2f} s, loading {loaded:.2f} s, both {both:.2f} s"
    yield f"{both / max(computing, loaded):.2f} times the longer"


def bits(setup: Setup) -> Iterator[str]:
    """The default selector's KL to full prefill on the same questions, with 16 and with 8 bits."""
    if setup.squad is None:
        raise JblendError("this part needs --squad FILE")
    asked = {"file": str(setup.squad), "part": [0.5, 0.625], "examples": setup.questions, "max_tokens": 16}
    (task,), kls = read_sweep({"models": [setup.model], "tasks": [asked]}).tasks, []
    wide, narrow = (setup.engine(dtype, store_dtype=dtype) for dtype in ("float16", "int8"))
    for index in range(len(task.chosen)):
        answer = wide.generate(
            prompt := task.prompt(index, wide.input_processor), task.sampling, FullPrefill()
        ).token_ids
        exact = wide.score(prompt, answer, FullPrefill())
        kls.append([metrics.kl(exact, each.score(prompt, answer)) for each in (wide, narrow)])
    wide.flush()
    narrow.flush()
    before, after = np.transpose(kls)
    times, low, high = Bootstrap(len(kls)).quotient(after, before)
    yield f"bytes: {_size(setup.scratch / 'int8') / _size(setup.scratch / 'float16'):.1%} of 16 bits'"
    yield f"KL: {before.mean():.5f} in 16 bits, {after.mean():.5f} in 8: {times:.3f} times ({low:.3f} to {high:.3f})"


def indexing(setup: Setup) -> Iterator[str]:
    """From files to a synced store, against a batch of full prefills whose preamble comes from the prefix cache."""
    engine, rounds = setup.engine(), count(100)
    fresh = lambda: [f"{number} {each}" for number in [next(rounds)] for each in sample.documents()]
    (corpus := setup.scratch / "corpus").mkdir()

    def index() -> speed.Timing:
        for number, text in enumerate(fresh()):
            (corpus / f"{number}.txt").write_text(text, "utf-8")
        done = engine.index(corpus, digests=False)
        return {"speed": done.tokens / done.seconds}

    def prefill() -> speed.Timing:
        chunks, started = list(map(engine.input_processor.tokenize_document, fresh())), perf_counter()
        engine.generate([Prompt.from_ids(engine.input_processor.preamble, (), ids) for ids in chunks], Sampling(1))
        return {"speed": sum(map(len, chunks)) / (perf_counter() - started)}

    timed = speed.alternate({"index": index, "prefill": prefill}, setup.repeats)
    ours, full = (each["speed"] for each in timed.values())
    yield f"indexing {ours:.0f} tokens/s, full prefill {full:.0f}: {ours / full:.2f} times its speed"


def scale(setup: Setup) -> Iterator[str]:
    """Entries of one number each, in stores with a quota. No model is loaded."""
    arrays = {"ids": np.ones(1, np.int32)} | dict.fromkeys(entry.KV, np.ones((1, 1, 1, 1), np.float32))
    key = lambda number: hashlib.sha256(str(number).encode()).digest()
    random = np.random.default_rng(0)

    def case(entries: int) -> speed.Case:
        folder = Folder.open(url := str(setup.scratch / str(entries)), limit=2**40)
        for number in range(entries):
            (path := Path(url, chunk_name(key(number)))).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(entry.serialize(key(number), arrays, {}))
        folder.create()
        folder.catalog.relist()

        def run() -> speed.Timing:
            some, absent = key(random.integers(entries)), key(-1 - random.integers(2**40))
            jobs = {
                "open": lambda: Folder.open(url),
                "hit": lambda: folder.reader(some).read(entry.KV),
                "miss": lambda: folder.holds(absent, None),
                "mark as used": lambda: folder.catalog.touch([chunk_name(some)]),
                "write": lambda: folder.put(some, entry.serialize(some, arrays, {})),
            }
            return {name: _seconds(job) for name, job in jobs.items()}

        return run

    small, large = speed.alternate({"small": case(1000), "large": case(100_000)}, 100 * setup.repeats).values()
    for name, few in small.items():
        yield f"{name}: {few * 1e3:.2f} ms at 1,000, {large[name] * 1e3:.2f} at 100,000: {large[name] / few:.2f} times"


def _first_token(engine: Engine, selector: Selector | None, before: Callable[[TokenPrompt], None]) -> speed.Case:
    prompts = speed.Workload().prompts(engine)

    def run() -> speed.Timing:
        engine.add_documents((prompt := next(prompts)).chunks, selector)
        before(prompt)
        done = engine.generate(prompt, Sampling(1), selector)
        assert done.ttft is not None and not done.usage.encoded
        return done.blend.times | {"first_token": done.ttft}

    return run


def _forget(engine: Engine, prompt: TokenPrompt, selector: Selector | None) -> None:
    assert engine._loop.loader is not None
    engine._loop.loader.forget(
        engine._loop.state, engine.input_processor.make_request(prompt, Sampling(1), selector).keys
    )


def _files(folder: Path) -> Iterator[Path]:
    return folder.rglob("*.safetensors")


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files(folder))


def _seconds(job: Callable[[], object]) -> float:
    started = perf_counter()
    job()
    return perf_counter() - started


PARTS = {part.__name__: part for part in (disk, throttled, bits, indexing, scale)}
