"""The phases of a sequence's life, and the moves between them.

A blend goes WAITING, SELECTING, PLACING, PREFILLING, DECODING, FINISHED. A sequence skips what it has no need of:
a plain prompt starts at PREFILLING, and a blend that resumes after a preemption keeps its selection.
A conversation goes from PREFILLING back to SELECTING for each further round.
"""

from enum import Enum, auto


class Phase(Enum):
    """What a sequence needs next. Only `Sequence._enter` changes it."""

    # These hold no pages.
    WAITING = auto()  # in the waiting queue: new, or preempted
    WAITING_FOR_PARENT = auto()  # a sample or beam, until its parent has computed the prompt
    FORKED = auto()  # a parent, while its children run

    # These are in the running queue.
    ENCODING = auto()  # an `encode_only` request gets its chunks into the chunk cache
    SELECTING = auto()  # it places its chunks, and gathers the attention or the drift that its selector needs
    PLACING = auto()  # it has its selection, and some chunks are still to be placed
    PREFILLING = auto()  # it computes its pending positions: prefill, recompute, replay or scoring
    DECODING = auto()  # one token a step
    WAITING_FOR_BEAMS = auto()  # a beam has its candidates, and its siblings do not all have theirs

    FINISHED = auto()  # it has a `finish_reason`


PREEMPTED = {Phase.WAITING, Phase.WAITING_FOR_PARENT}

# Where each phase can lead. Any can also lead to FINISHED, by an error or a cancellation.
TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.WAITING: {Phase.ENCODING, Phase.SELECTING, Phase.PLACING, Phase.PREFILLING},
    Phase.WAITING_FOR_PARENT: {Phase.PREFILLING},
    Phase.FORKED: {Phase.WAITING},
    Phase.ENCODING: {Phase.WAITING},
    Phase.SELECTING: {Phase.PLACING, Phase.PREFILLING, Phase.WAITING},
    Phase.PLACING: {Phase.PREFILLING, Phase.WAITING},
    Phase.PREFILLING: {Phase.DECODING, Phase.FORKED, Phase.SELECTING, Phase.PLACING, *PREEMPTED},
    Phase.DECODING: {Phase.WAITING_FOR_BEAMS, Phase.PREFILLING, *PREEMPTED},  # PREFILLING, to score a continuation
    Phase.WAITING_FOR_BEAMS: {Phase.DECODING, Phase.WAITING_FOR_PARENT},
    Phase.FINISHED: set(),
}
