"""The measurements behind the server's figures in docs/performance.md. Each yields lines to print."""

import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from time import monotonic, perf_counter, sleep
from typing import Any

from jblend.engine import Engine
from jblend.messages.request import Sampling
from jblend.model.checkpoint import Checkpoint
from jblend.text import sample
from jblend.text.prompt import Prompt
from scripts.benchmarks.server_process import Server, events, launched

CHAT = "/v1/chat/completions"
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
        "num_key_value_heads": 1, "max_position_embeddings": 1024}  # fmt: skip


def soak(model: str, clients: int = 64, minutes: int = 5) -> Iterator[str]:
    """Every request brings a document that no other has, so the chunk cache evicts all the time."""
    sentences = ". ".join(sample.documents()).split(". ")

    def client(server: Server, random: Random, end: float) -> Counter[str]:
        seen: Counter[str] = Counter()
        while monotonic() < end:
            documents = [*random.sample(sentences, 3), f"Ticket {random.getrandbits(64)}."]
            body = _asking(random.choice(sample.QUESTIONS), documents, random.randint(16, 48)) | {"temperature": 1}
            leaves = random.random() < 0.2
            with server.open(CHAT, body) as response:
                chunks = list(islice(events(response), random.randint(1, 4) if leaves else None))
            fine = response.status == 200 and "error" not in chunks[-1] and (leaves or "usage" in chunks[-1])
            seen[f"failed with {response.status}" if not fine else "left" if leaves else "answered"] += 1
        return seen

    settings = "--set", "random_weights=true", "--set", "chunk_cache_bytes=2MB", "--set", "max_batched_tokens=128"
    with _tiny(model) as folder, launched(folder, *settings) as server, ThreadPoolExecutor(clients) as pool:
        server.wait_until_ready()
        warm, end = server.metrics()["compiles_total"], monotonic() + 60 * minutes
        running = [pool.submit(client, server, Random(each), end) for each in range(clients)]
        for minute in range(1, minutes + 1):
            sleep(60)
            now = server.metrics()
            resident = now["process_resident_memory_bytes"] / 2**20
            yield f"minute {minute}: {now['completed_total']:,.0f} answered, {resident:.1f} MiB resident"
        seen = sum((each.result() for each in running), Counter[str]())
        sleep(1)
        now = server.metrics()
    faults = sum(count for name, count in now.items() if CHAT in name and "_total" in name and 'status="5' in name)
    yield (
        f"{dict(seen)}; {now['cancelled_total']:,.0f} cancelled, {faults:.0f} 5xx, {now['pages_in_use']:.0f} pages in "
        f"use, {now['compiles_total'] - warm:.0f} compiles, {now['chunk_evictions_total']:,.0f} chunks evicted"
    )


def latency(model: str, rounds: int = 60) -> Iterator[str]:
    """To the first piece of a stream over two cached documents, in turns. HTTP opens a new connection each time."""
    documents, question = sample.documents()[:2], sample.QUESTIONS[0]
    engine, pairs = Engine.from_pretrained(model), []
    with launched(model, "--no-warmup") as server:
        for _ in range(3 + rounds):
            started = perf_counter()
            pieces = engine.stream(Prompt(documents=documents, question=question), Sampling(4, ignore_eos=True))
            python = (next(pieces), perf_counter() - started)[1]
            list(pieces)
            started = perf_counter()
            with server.open(CHAT, _asking(question, documents, 4)) as response:
                http = (next(chunks := events(response)), perf_counter() - started)[1]
                list(chunks)
            pairs.append((python * 1e3, http * 1e3))
    python, http = map(median, zip(*pairs[3:], strict=True))
    low, middle, high = quantiles(each[1] - each[0] for each in pairs[3:])
    yield f"ms: Python {python:.1f}, HTTP {http:.1f}; the paired difference {middle:+.1f} ({low:+.1f} to {high:+.1f})"


def harness(model: str) -> Iterator[str]:
    """lm-eval's `local-completions` against its transformers back end. It needs `pip install 'lm-eval[api]'`."""
    from lm_eval import simple_evaluate

    with TemporaryDirectory() as folder, launched(model, "--no-warmup") as server:
        ours = {"model": model, "base_url": f"{server.url}/completions", "num_concurrent": 1}
        peer = {"pretrained": model, "dtype": "float32", "device": "cpu"}
        run = lambda name, arguments: simple_evaluate(name, arguments, _tasks(Path(folder)), bootstrap_iters=0)
        served, direct = run("local-completions", ours), run("hf", peer)
    for task, scores in direct["results"].items():
        for name in (each for each in scores if each.endswith(",none") and "stderr" not in each):
            yield f"{task}, {name[:-5]}: {served['results'][task][name]:.6g} served, {scores[name]:.6g} by transformers"
        same = [a["resps"] == b["resps"] for a, b in zip(*(x["samples"][task] for x in (served, direct)), strict=True)]
        if task == "generation":
            yield f"{sum(same)} of {len(same)} generated texts are the same"


def _tasks(folder: Path) -> list[dict[str, Any]]:
    """Go on with the opening words of each sample document: by choosing among four endings, and freely."""
    words, rows = [each.split("\n")[1].split() for each in sample.documents()], []
    for at, each in enumerate(words):
        for cut in (6, 16):
            choices = [" ".join(words[(at + other - at % 4) % len(words)][cut : cut + 3]) for other in range(4)]
            rows.append({"start": " ".join(each[:cut]), "choices": choices, "label": at % 4, "word": each[cut]})
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    generation = {"generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False, "temperature": 0}}
    kinds: dict[str, dict[str, Any]] = {
        "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "next_word": {"output_type": "loglikelihood", "doc_to_target": " {{word}}"},
        "generation": {"output_type": "generate_until", "doc_to_target": "word"} | generation,
    }
    return [shared | {"task": name, "doc_to_text": "start"} | each for name, each in kinds.items()]


def _asking(question: str, documents: list[str], tokens: int) -> dict[str, Any]:
    asked = {"messages": [{"role": "user", "content": question}], "documents": documents, "max_tokens": tokens}
    return asked | {"temperature": 0, "ignore_eos": True, "stream": True}


@contextmanager
def _tiny(model: str) -> Iterator[Path]:
    """The model's tokenizer, over two narrow layers."""
    source = Checkpoint.open(model).folder
    with TemporaryDirectory() as name:
        for each in [*source.glob("*token*.json"), *source.glob("*.jinja")]:
            shutil.copy(each, name)
        config = json.loads((source / "config.json").read_bytes()) | TINY
        Path(name, "config.json").write_text(json.dumps(config))
        yield Path(name)


PARTS: dict[str, Callable[[str], Iterator[str]]] = {"soak": soak, "latency": latency, "harness": harness}
