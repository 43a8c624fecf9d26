"""The measurements behind the server's figures in docs/performance.md. Each of `PARTS` yields lines to print."""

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

CHAT_ROUTE = "/v1/chat/completions"
TINY_SIZES = {
    "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 1024,
}  # fmt: skip
WARMUP_ROUNDS = 3


def soak(model: str, clients: int = 64, minutes: int = 5) -> Iterator[str]:
    """Load a server for minutes, and watch for leaks and errors. Every request has a new document, to evict others."""
    settings = "--set", "random_weights=true", "--set", "chunk_cache_bytes=2MB", "--set", "max_batched_tokens=128"
    with _tiny_model(model) as folder, launched(folder, *settings) as server, ThreadPoolExecutor(clients) as pool:
        server.wait_until_ready()
        warmup_compiles = server.metrics()["compiles_total"]
        deadline = monotonic() + 60 * minutes
        futures = [pool.submit(_soak_client, server, Random(seed), deadline) for seed in range(clients)]
        for minute in range(1, minutes + 1):
            sleep(60)
            metrics = server.metrics()
            resident = metrics["process_resident_memory_bytes"] / 2**20
            yield f"minute {minute}: {metrics['completed_total']:,.0f} answered, {resident:.1f} MiB resident"
        outcomes = sum((future.result() for future in futures), Counter[str]())
        sleep(1)  # for the server to notice the last clients that left
        metrics = server.metrics()
    chat_counters = [name for name in metrics if CHAT_ROUTE in name and "_total" in name]
    server_errors = sum(metrics[name] for name in chat_counters if 'status="5' in name)
    yield (
        f"{dict(outcomes)}; {metrics['cancelled_total']:,.0f} cancelled, {server_errors:.0f} 5xx, "
        f"{metrics['pages_in_use']:.0f} pages in use, {metrics['compiles_total'] - warmup_compiles:.0f} compiles, "
        f"{metrics['chunk_evictions_total']:,.0f} chunks evicted"
    )


def _soak_client(server: Server, random: Random, deadline: float) -> Counter[str]:
    """Stream one answer after another until the deadline, leaving a fifth of them early. Count how they ended."""
    sentences = ". ".join(sample.documents()).split(". ")
    outcomes: Counter[str] = Counter()
    while monotonic() < deadline:
        documents = [*random.sample(sentences, 3), f"Ticket {random.getrandbits(64)}."]
        body = _chat_body(random.choice(sample.QUESTIONS), documents, random.randint(16, 48)) | {"temperature": 1}
        leaves_early = random.random() < 0.2
        with server.open(CHAT_ROUTE, body) as response:
            received = list(islice(events(response), random.randint(1, 4) if leaves_early else None))
        if response.status == 200 and "error" not in received[-1] and (leaves_early or "usage" in received[-1]):
            outcomes["left" if leaves_early else "answered"] += 1
        else:
            outcomes[f"failed with {response.status}"] += 1
    return outcomes


def latency(model: str, rounds: int = 60) -> Iterator[str]:
    """Time a stream's first piece over two cached documents, in turns from Python and over a new HTTP connection."""
    documents = sample.documents()[:2]
    question = sample.QUESTIONS[0]
    engine = Engine.from_pretrained(model)
    python_ms = []
    http_ms = []
    with launched(model, "--no-warmup") as server:
        for _ in range(WARMUP_ROUNDS + rounds):
            started = perf_counter()
            pieces = engine.stream(Prompt(documents=documents, question=question), Sampling(4, ignore_eos=True))
            python_ms.append(_first_item_ms(pieces, started))
            started = perf_counter()
            with server.open(CHAT_ROUTE, _chat_body(question, documents, 4)) as response:
                http_ms.append(_first_item_ms(events(response), started))
    del python_ms[:WARMUP_ROUNDS], http_ms[:WARMUP_ROUNDS]
    low, middle, high = quantiles(http - python for python, http in zip(python_ms, http_ms, strict=True))
    result = f"{middle:+.1f} ms on {median(python_ms):.0f}, with quartiles of {low:+.1f} and {high:+.1f}"
    yield f"what HTTP adds to the first piece of a stream over two documents: {result}"


def _first_item_ms(stream: Iterator[object], started: float) -> float:
    """Read a stream to its end, and return the milliseconds from `started` to its first item."""
    next(stream)
    milliseconds = (perf_counter() - started) * 1e3
    list(stream)
    return milliseconds


def harness(model: str) -> Iterator[str]:
    """Compare lm-eval's scores through our server and through transformers. It needs `pip install 'lm-eval[api]'`."""
    from lm_eval import simple_evaluate

    with TemporaryDirectory() as folder, launched(model, "--no-warmup") as server:
        ours = {"model": model, "base_url": f"{server.url}/completions", "num_concurrent": 1}
        peer = {"pretrained": model, "dtype": "float32", "device": "cpu"}
        served = simple_evaluate("local-completions", ours, _write_tasks(Path(folder)), bootstrap_iters=0)
        direct = simple_evaluate("hf", peer, _write_tasks(Path(folder)), bootstrap_iters=0)
    for task, scores in direct["results"].items():
        for name, score in scores.items():
            if name.endswith(",none") and "stderr" not in name:  # lm-eval names a score "METRIC,FILTER"
                metric = name.removesuffix(",none")
                yield f"{task}, {metric}: {served['results'][task][name]:.6g} served, {score:.6g} by transformers"
        pairs = zip(served["samples"][task], direct["samples"][task], strict=True)
        same = [served_sample["resps"] == direct_sample["resps"] for served_sample, direct_sample in pairs]
        if task == "generation":
            yield f"{sum(same)} of {len(same)} generated texts are the same"


def _write_tasks(folder: Path) -> list[dict[str, Any]]:
    """Write a data set, and return lm-eval tasks that go on from each sample document's opening words."""
    texts = [document.split("\n")[1].split() for document in sample.documents()]
    rows = []
    for index, words in enumerate(texts):
        label = index % 4  # the place of its own ending among those of three neighbouring documents
        for cut in (6, 16):
            choices = [" ".join(texts[(index + place - label) % len(texts)][cut : cut + 3]) for place in range(4)]
            rows.append({"start": " ".join(words[:cut]), "choices": choices, "label": label, "word": words[cut]})
    path = folder / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(path)}}, "test_split": "test"}
    generation = {"generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False, "temperature": 0}}
    tasks: dict[str, dict[str, Any]] = {
        "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "next_word": {"output_type": "loglikelihood", "doc_to_target": " {{word}}"},
        "generation": {"output_type": "generate_until", "doc_to_target": "word"} | generation,
    }
    return [shared | {"task": name, "doc_to_text": "start"} | task for name, task in tasks.items()]


def _chat_body(question: str, documents: list[str], max_tokens: int) -> dict[str, Any]:
    body = {"messages": [{"role": "user", "content": question}], "documents": documents, "max_tokens": max_tokens}
    return body | {"temperature": 0, "ignore_eos": True, "stream": True}


@contextmanager
def _tiny_model(model: str) -> Iterator[Path]:
    """Yield a folder with the model's tokenizer, and a config of two narrow layers. It has no weights."""
    source = Checkpoint.open(model).folder
    with TemporaryDirectory() as folder:
        for path in [*source.glob("*token*.json"), *source.glob("*.jinja")]:
            shutil.copy(path, folder)
        config = json.loads((source / "config.json").read_bytes()) | TINY_SIZES
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


PARTS: dict[str, Callable[[str], Iterator[str]]] = {"soak": soak, "latency": latency, "harness": harness}
