"""Find the runs of a prompt's ids that are slices of indexed chunks, by seeding and extending.

Every window of the prompt is looked up among the chunks' hashed windows. A hit is a seed, which is extended both ways
by comparing the ids themselves, so a wrong hash costs only time. The longest matches are then taken first.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt

from jblend.store.segment import STRIDE, WINDOW, IndexedChunk, Segment, hash_windows, ranges

MIN_MATCH_TOKENS = WINDOW + STRIDE  # so every match holds a whole hashed window of its chunk
SPARE_EXTENSIONS = 256  # a prompt may extend this many seeds, and one more for each `WINDOW` of its tokens


class Match(NamedTuple):
    """The prompt's ids from `start` to `stop` are those of `chunk` from `offset` on."""

    start: int
    stop: int
    chunk: IndexedChunk
    offset: int


class _Seeds(NamedTuple):
    """Windows of the prompt that have the hash of an indexed one. Of several in a row, only the first is here."""

    positions: Int[np.ndarray, " seeds"]  # in the prompt
    places: Int[np.ndarray, " seeds"]  # in the segment
    windows: Int[np.ndarray, " seeds"]  # how many were in that row
    segment_numbers: Int[np.ndarray, " seeds"]


def find_matches(ids: Sequence[int], segments: Sequence[Segment]) -> list[Match]:
    """Return disjoint matches of at least `MIN_MATCH_TOKENS`, in the prompt's order.

    The longest goes first, and the others keep what it leaves. Of equal ones the earliest in the prompt goes first, and
    then that of the lowest `IndexedChunk.rank`. However the text repeats, the work is bounded by the prompt's length.
    """
    if len(ids) < MIN_MATCH_TOKENS or not segments:
        return []
    prompt = np.array(ids, np.uint32)
    hashes = hash_windows(prompt, np.arange(len(prompt) - WINDOW + 1))
    positions = np.argsort(hashes)  # a search for sorted values stays in the processor's cache
    hashes = hashes[positions]
    by_segment = [_find_seeds(hashes, positions, segment, number) for number, segment in enumerate(segments)]
    seeds = _Seeds(*map(np.concatenate, zip(*by_segment, strict=True)))
    matches = []
    for seed in _most_promising(seeds, SPARE_EXTENSIONS + len(prompt) // WINDOW):
        segment = segments[seeds.segment_numbers[seed]]
        matches.append(_extend(prompt, int(seeds.positions[seed]), segment, int(seeds.places[seed])))
    return _longest_first(matches, len(prompt))


def _find_seeds(
    hashes: UInt[np.ndarray, " windows"], positions: Int[np.ndarray, " windows"], segment: Segment, number: int
) -> _Seeds:
    """Look up the prompt's windows, which have these sorted hashes and positions, in one segment."""
    candidates = np.flatnonzero(segment.may_have(hashes))
    first_rows = segment.window_hashes.searchsorted(hashes[candidates])
    counts = segment.window_hashes.searchsorted(hashes[candidates], "right") - first_rows
    places = segment.window_places[ranges(first_rows, counts)].astype(np.int64)
    positions = np.repeat(positions[candidates], counts)

    # The hits of one match have the same shift between the prompt and the segment, and follow each other by a stride.
    order = np.lexsort((positions, places - positions))
    places = places[order]
    positions = positions[order]
    opens_row = np.ones(len(places), bool)
    opens_row[1:] = (np.diff(places) != STRIDE) | (np.diff(positions) != STRIDE)
    firsts = np.flatnonzero(opens_row)
    windows = np.diff(firsts, append=len(places))
    return _Seeds(positions[firsts], places[firsts], windows, np.full(len(firsts), number))


def _most_promising(seeds: _Seeds, limit: int) -> list[int]:
    """Choose up to `limit` seeds, evenly over the prompt: the longest of each stretch, then the second longest..."""
    stretches = seeds.positions // WINDOW
    order = np.lexsort((seeds.positions, -seeds.windows, stretches))
    stretches = stretches[order]
    rank_in_stretch = np.arange(len(order)) - stretches.searchsorted(stretches)
    return order[np.lexsort((-seeds.windows[order], rank_in_stretch))[:limit]].tolist()


def _extend(prompt: UInt[np.ndarray, " tokens"], position: int, segment: Segment, place: int) -> Match:
    """Return the run of equal ids around a position in the prompt and a place in a chunk. It may be empty."""
    number = int(segment.chunk_starts.searchsorted(place, "right")) - 1
    chunk_start, chunk_stop = segment.chunk_starts[number : number + 2].tolist()
    shift = place - position
    first = max(chunk_start - shift, 0)
    end = min(chunk_stop - shift, len(prompt))
    unequal = first + (prompt[first:end] != segment.ids[first + shift : end + shift]).nonzero()[0]
    unequal_before = int(unequal.searchsorted(position))
    start = int(unequal[unequal_before - 1]) + 1 if unequal_before else first
    stop = int(unequal[unequal_before]) if unequal_before < len(unequal) else end
    return Match(start, stop, IndexedChunk(segment, number), start + shift - chunk_start)


def _longest_first(matches: list[Match], prompt_length: int) -> list[Match]:
    """Take the longest match again and again, with each cut down to the tokens that are still free."""
    queue: list[tuple[int, int, tuple[bytes, int], int, int]] = []

    def enqueue(index: int) -> None:
        start, stop, chunk, offset = matches[index]
        if stop - start >= MIN_MATCH_TOKENS:
            heapq.heappush(queue, (start - stop, start, chunk.rank, offset, index))

    for index in range(len(matches)):
        enqueue(index)
    is_taken = bytearray(prompt_length)
    taken = []
    while queue:
        index = heapq.heappop(queue)[-1]
        match = matches[index]
        # What was taken is at least as long as this match, so it can only cover its ends.
        start = is_taken.find(0, match.start, match.stop)
        stop = is_taken.rfind(0, match.start, match.stop) + 1
        if (start, stop) == (match.start, match.stop):
            is_taken[start:stop] = b"\1" * (stop - start)
            taken.append(match)
        elif start >= 0:
            matches[index] = Match(start, stop, match.chunk, match.offset + start - match.start)
            enqueue(index)
    return sorted(taken, key=lambda match: match.start)
