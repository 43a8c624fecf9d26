"""One request on its way from submission to completion."""

from collections import defaultdict
from collections.abc import Iterable
from math import isnan

import numpy as np

from jblend.config.limits import Limits
from jblend.host.interrupts import uninterrupted
from jblend.messages.completion import RowDetail
from jblend.messages.plan import PageTable, SamplingMetadata, read_only
from jblend.messages.request import Chunk, Request
from jblend.scheduler.beams import Search
from jblend.scheduler.prefix import Chain
from jblend.store.memory import ChunkCache, Entry
from jblend.text.prompt import TokenIds
from jblend.text.tokenizer import TextStream

NOT_A_NUMBER = "the model's output is NaN; check its weights, and in float16 try another dtype"
NOTHING = read_only(np.zeros(0, np.int32))
NO_EOS: frozenset[int] = frozenset()


class Sequence:
    """A pause keeps the tokens, the selection and the results; `pending_from` then says what to compute again."""

    __slots__ = (
        "_answer_ended",
        "_eos",
        "_last",
        "_read",
        "_stops",
        "_stream",
        "_unscored",
        "_written",
        "arrival",
        "branches",
        "cause",
        "chain",
        "decode_seconds",
        "decoding",
        "details",
        "distributions",
        "drift",
        "encoded",
        "error",
        "fetched",
        "finish_reason",
        "forced",
        "frontier",
        "group_id",
        "id",

        "logprobs",
        "offer",
        "pages",
        "pending",
        "pins",
        "placed",
        "prefix_hit",
        "prompt_details",
        "prompt_logprobs",
        "published",
        "queue",
        "rank",
        "request",
        "room",
        "sampling_metadata",
        "scores",
        "search",
        "searches",
        "selected",
        "sequence_slots",
        "shown",
        "span",
        "times",
        "tokens",
        "ttft",
    )  # fmt: skip

    def __init__(
        self,
        id: int,
        request: Request,
        arrival: float,
        limits: Limits,
        stream: TextStream,
        eos: frozenset[int],
        group_id: int | None = None,
    ) -> None:
        """With `group_id` it is a branch of that request, whose ids follow the request's own."""
        prompt, size = request.prompt, len(request.prompt.ids)
        self.id, self.request, self.arrival, self.rank = id, request, arrival, (arrival, id)
        self.span = len(prompt.prefix), size - len(prompt.question)  # of the chunk tokens
        tokens = np.zeros(size + request.sampling.max_tokens, np.int32)
        tokens[:size] = prompt.ids
        self._written, self._last = tokens.data, len(tokens) - 1
        self.group_id, self._stops = id if group_id is None else group_id, request.sampling.stop
        self.sampling_metadata = SamplingMetadata(
            self.group_id, max(id - self.group_id - 1, 0), size, request.sampling, request.adapter
        )
        self._eos = NO_EOS if request.sampling.ignore_eos else eos
        self.tokens, self.chain = read_only(tokens), Chain(tokens, limits, prompt.cache_salt, request.adapter)
        self.frontier = size - 1  # the position whose row yields the next output
        self.selected: np.ndarray | None = None  # positions; None until the selection is made
        self.scores = np.zeros(self.span[1] - self.span[0])

        # See branching.py.
        self.sequence_slots = request.branches if group_id is None else 1
        self.branches: list[Sequence] = []
        self.searches = request.sampling.beams > 1
        self.search = Search(request.sampling, self._eos, stream) if self.searches and group_id is None else None
        self.offer: RowDetail | None = None  # a beam's row, while it waits for the others

        # What it holds while it runs.
        self.queue: list[Sequence] | None = None
        self.pages: PageTable = NOTHING
        self.room = 0  # the slots in those pages
        self.pins: dict[bytes, None] = {}  # keys in the chunk cache
        self.fetched: dict[bytes, Entry | None] = {}  # from the lower tiers, and not pinned yet; None is a miss
        self.placed = 0  # chunks, from the first, that are in its pages for good
        self.shown = 0  # and those that a probe can see
        self.drift: list[np.ndarray] = []  # of those chunks, until the selection is made
        self.published = 0  # pages that the prefix cache has been offered
        self.pending = NOTHING  # ascending positions still to compute: until the selection is made, only the prefix's
        self.decoding = False  # nothing is left but the token at `frontier`, which `pending` does not list

        self._stream, self._read = stream, size
        self.logprobs: list[float] = []
        self.details: list[RowDetail] = []
        self.prompt_logprobs: list[float] = []
        self.prompt_details: list[dict[int, float]] = []
        self.distributions: list[list[np.ndarray]] = []  # for each continuation, in parts
        self.forced: TokenIds = ()  # the continuation that is being scored
        self._unscored, self._answer_ended = request.continuations, "length"
        self.prefix_hit: int | None = None  # at its first admission
        self.encoded = 0
        self.times: dict[str, float] = defaultdict(float)
        self.decode_seconds = 0.0
        self.ttft: float | None = None
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.cause: BaseException | None = None
        if not request.generates:
            self._force()

    @property
    def known(self) -> int:
        """How many tokens need a slot before anything more is sampled."""
        return len(self.tokens) - 1 if self.forced else self.frontier + (not self.branches)

    @property
    def first_output(self) -> int:
        """The position of the next row whose logits are wanted."""
        told, asks = len(self.prompt_logprobs), self.request.sampling.prompt_logprobs and self.group_id == self.id
        return told if asks and told + 1 < self.sampling_metadata.prompt_length else self.frontier

    @property
    def is_prefilled(self) -> bool:
        return self.selected is not None and self.placed == len(self.request.chunks) and not len(self.pending)

    def reserved(self, limits: Limits) -> int:
        """The slots that it starts with. An answer that has outgrown its windows is replayed in no more than it had."""
        request = self.request
        if request.continuations:  # it goes back to score, so the continuations to come have theirs
            return max([self.known, *(len(request.prompt.ids) + len(ids or ()) - 1 for ids in self._unscored)])
        return min(self.frontier + 1, limits.slots_in(request.peak_pages(limits)))

    @property
    def upcoming(self) -> int:
        """The next position to compute, once the selection is made."""
        return int(self.pending[0]) if len(self.pending) else self.frontier

    @property
    def exact(self) -> int:
        """Up to here the KV is a function of the tokens before it, so others may share it. A blend's is not."""
        if self.group_id != self.id:
            return 0
        final = (
            len(self.request.prompt.ids) - 1 if self.request.continuations else self.frontier
        )  # the rest is overwritten
        if self.request.inspected:  # inspection writes to the question's slots, so their pages cannot be shared
            final = min(final, self.span[1], len(self.request.prompt.ids) - 1)
        return min(self.span[0], final) if self.request.chunks else final

    @property
    def needs_probe(self) -> bool:
        request = self.request
        return bool(request.chunks and request.layers and request.prompt.question and request.selector.ratio > 0)

    @property
    def awaits_probe(self) -> bool:
        return self.selected is None and self.needs_probe

    def entry(self, cache: ChunkCache, key: bytes) -> Entry | None:
        return cache[key] if key in cache else self.fetched.get(key)

    def receive(self, key: bytes, entry: Entry | None, outline: bool, waited: float) -> None:
        if self.placed < len(self.request.chunks) and key not in self.pins and (self.selected is None or not outline):
            self.fetched[key] = entry
            if entry is not None:
                self.times["load"] = max(self.times["load"], waited)

    def pending_from(self, first: int) -> np.ndarray:
        """The positions to compute when those before `first` are done, and the chunks are placed."""
        start, stop = self.span
        if not self.request.chunks:
            return read_only(np.arange(first, self.known))
        if self.selected is None:
            return read_only(np.arange(first, start))
        rest = np.arange(min(stop, len(self.request.prompt.ids) - 1), self.known)
        return read_only(np.concatenate([np.arange(first, start), self.selected, rest]))

    @staticmethod
    def append(sequences: Iterable["Sequence"], drawn: Iterable[tuple[int, float]], seconds: float) -> None:
        """A token for each. This runs for every token of every answer, so it leaves the text for whoever asks."""
        for each, (token, logprob) in zip(sequences, drawn, strict=True):
            if isnan(logprob):
                each.fail(NOT_A_NUMBER)
                continue
            each.decode_seconds += seconds
            if each.searches:  # its token is chosen once all the beams have made their offers
                each.decoding = False
                continue
            each.logprobs.append(logprob)
            each.frontier = position = each.frontier + 1
            each._written[position] = token
            if token in each._eos or (each._stops and each._catch_up()):
                each.finish_reason = "stop"
            elif position == each._last:
                each.finish_reason = "length"

    def note(self, detail: RowDetail) -> None:
        if self.searches:
            self.offer = detail
        else:
            self.details.append(detail)

    @property
    def text(self) -> str:
        if self.search:  # any beam may yet win
            return self.search.answers("")[0].text if self.finish_reason else ""
        if self.branches:
            return self.branches[0].text
        with uninterrupted():
            self._catch_up()
            if self.finish_reason:
                self._stream.close()
        return self._stream.text

    def _catch_up(self) -> bool:
        """A token at a time, so that the text does not depend on when it is read. Returns whether it has stopped."""
        stop = len(self.request.prompt.ids) + len(self.logprobs)
        for token in self._written[self._read : stop]:
            if token not in self._eos:
                self._stream.push(token)
        self._read = stop
        return self._stream.stopped

    def append_given(self, rows: list[tuple[float, dict[int, float] | None]]) -> None:
        self.prompt_logprobs += [logprob for logprob, _ in rows]
        self.prompt_details += [top for _, top in rows if top]
        if any(isnan(logprob) for logprob, _ in rows):
            self.fail(NOT_A_NUMBER)

    def append_scores(self, distributions: np.ndarray) -> None:
        self.distributions[-1].append(distributions)
        self.frontier += len(distributions)
        if np.isnan(distributions).any():
            self.fail(NOT_A_NUMBER)
        elif not len(self.pending):
            self.finish_reason = self._answer_ended

    def rewind(self) -> bool:
        """For one that has just ended: if a continuation is left to score, go back to the prompt's last token."""
        if self.error or not self._unscored:
            return False
        assert self.finish_reason is not None
        self._answer_ended, self.finish_reason = self.finish_reason, None
        self._force()
        self.pending, self.decoding = read_only(np.arange(self.frontier, self.known)), False
        return True

    def _force(self) -> None:
        given = [ids or tuple(self.answer) for ids in self._unscored]
        self.forced, self._unscored = given[0], tuple(given[1:])
        self.tokens = read_only(np.array(self.request.prompt.ids + self.forced, np.int32))
        self.frontier = len(self.request.prompt.ids) - 1
        self.distributions.append([])

    @property
    def answer(self) -> list[int]:
        size = len(self.request.prompt.ids)
        return self._written[size : size + len(self.logprobs)].tolist()

    def fail(self, error: str, cause: BaseException | None = None) -> None:
        self.finish_reason, self.error, self.cause = "error", error, cause


def outline_key(chunk: Chunk, layers: tuple[int, ...]) -> bytes:
    return chunk.key + (chunk.digest_key or b"") + repr(layers).encode()
