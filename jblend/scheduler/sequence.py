"""`Sequence`: one stream of tokens on its way from submission to completion."""

from collections.abc import Iterable
from math import isnan

import numpy as np
from jaxtyping import Bool, Float, Int

from jblend.config.limits import Limits
from jblend.errors import JblendError
from jblend.messages.completion import RowDetail
from jblend.messages.plan import SamplingMetadata, read_only
from jblend.messages.request import Request, Round
from jblend.scheduler.beams import BeamSearch
from jblend.scheduler.blend_state import BlendState
from jblend.scheduler.kv_state import KVState
from jblend.scheduler.outputs import Outputs, Scoring, Timings
from jblend.scheduler.phase import TRANSITIONS, Phase
from jblend.scheduler.prefix import PageHashes
from jblend.scheduler.tokens import Tokens
from jblend.text.grammar import Matcher
from jblend.text.stream import TextStream

NAN_MESSAGE = "the model's output is NaN; check its weights, and in float16 try another dtype"


class Sequence:
    """A request, or one of its samples or beams. It holds the parts, and moves from phase to phase.

    A request with several samples or beams is a group: a parent, and a child for each (see groups.py).
    A preemption keeps the tokens, the selection and the outputs, and the KV is computed again.
    """

    __slots__ = (
        "arrival", "beam_row", "beam_search", "blend", "cause", "children", "error", "finish_reason", "group_id", "id",
        "is_beam", "kv", "matcher", "outputs", "phase", "priority", "request", "sampling_metadata", "scoring",
        "timings", "tokens",
    )  # fmt: skip

    def __init__(
        self,
        id: int,
        request: Request,
        arrival: float,
        limits: Limits,
        stream: TextStream,
        eos: frozenset[int],
        parent_id: int | None = None,
    ) -> None:
        """Make a sequence that holds no pages yet. The ids of children must follow their parent's."""
        prompt = request.prompt
        sampling = request.sampling
        self.id = id
        self.group_id = id if parent_id is None else parent_id
        self.request = request
        self.arrival = arrival
        self.priority = (arrival, id)  # the lowest goes first
        child_index = 0 if parent_id is None else id - parent_id - 1
        self.sampling_metadata = SamplingMetadata(
            self.group_id, child_index, len(prompt.ids), sampling, request.adapter, request.attention_exponent
        )
        self.matcher = request.grammar.start() if request.grammar else None
        if self.matcher:
            self.sampling_metadata = self.sampling_metadata._replace(token_mask=self.matcher.mask)

        self.phase = Phase.WAITING_FOR_PARENT if self.is_child else Phase.WAITING
        self.finish_reason: str | None = None
        self.error: str | None = None
        self.cause: BaseException | None = None  # of the error

        stop_ids = frozenset(sampling.stop_token_ids).union(() if sampling.ignore_eos else eos)
        self.tokens = Tokens(prompt.ids, sampling, stream, stop_ids)
        self.kv = KVState(PageHashes(self.tokens.ids, limits, request))
        self.blend = BlendState(request)
        self.outputs = Outputs()
        self.scoring = Scoring(request.continuations)
        self.timings = Timings()

        self.children: list[Sequence] = []
        self.is_beam = sampling.beams > 1 and self.is_child
        self.beam_row: RowDetail | None = None  # a beam's candidates, while it waits for its siblings
        self.beam_search: BeamSearch | None = None
        if sampling.beams > 1 and not self.is_child:
            self.beam_search = BeamSearch(sampling, self.tokens.eos, stream)

        if request.branches > 1 and not self.is_child:
            child_ids = range(id + 1, id + 1 + request.branches)
            self.children = [Sequence(child, request, arrival, limits, stream.copy(), eos, id) for child in child_ids]
        if not request.generates:
            self._load_next_continuation("length")

    @property
    def is_child(self) -> bool:
        return self.group_id != self.id

    @property
    def num_sequence_slots(self) -> int:
        """How much of `max_sequences` it takes. A parent holds a slot for each unfinished child."""
        return len(self.unfinished_children()) if self.children else 1

    def unfinished_children(self) -> list["Sequence"]:
        return [child for child in self.children if not child.finish_reason]

    @property
    def text(self) -> str:
        """The answer so far. A group's is that of its first sample, or in the end that of its best beam."""
        if self.beam_search:
            return self.beam_search.answers("")[0].text if self.finish_reason else ""
        if self.children:
            return self.children[0].text
        return self.tokens.text(is_finished=self.finish_reason is not None)

    # What the planner asks.

    @property
    def num_kv_tokens(self) -> int:
        """How many tokens need KV before anything more is sampled."""
        if self.scoring.is_active:
            return len(self.tokens.ids) - 1
        if self.children:  # each child computes the prompt's last token itself
            return self.tokens.last_position
        return self.tokens.last_position + 1

    @property
    def next_position(self) -> int:
        """The first position whose KV may still change."""
        pending = self.kv.pending
        if len(pending):
            return int(pending[0])
        return self.blend.round.start if self.phase is Phase.SELECTING else self.tokens.last_position

    @property
    def next_output_position(self) -> int:
        """The position of the next row whose logits are wanted."""
        if self.request.sampling.prompt_logprobs and not self.is_child:
            num_reported = len(self.outputs.prompt_logprobs)
            if num_reported + 1 < self.tokens.prompt_length:
                return num_reported
        return self.tokens.last_position

    @property
    def num_shareable_tokens(self) -> int:
        """How many of its first tokens the prefix cache may get: those whose KV has a key, and stays."""
        if self.is_child:
            return 0
        request = self.request
        last_of_prompt = self.tokens.prompt_length - 1
        # Each continuation overwrites the slots from the prompt's last token on.
        count = last_of_prompt if request.continuations else self.tokens.last_position
        if request.inspected:  # inspection writes to the question's slots
            count = min(count, self.tokens.prompt_length - len(request.prompt.question), last_of_prompt)
        for round in request.rounds:
            if round.chunks and (round.key is None or request.inspected):
                return min(count, round.start)
        return count

    @property
    def num_hittable_tokens(self) -> int:
        """How many of its first tokens the prefix cache may give. It always blends its last round itself."""
        last_round = self.request.rounds[-1]
        return min(self.num_shareable_tokens, last_round.start) if last_round.chunks else self.num_shareable_tokens

    @property
    def num_final_tokens(self) -> int:
        """How many of its first tokens have their KV for good. A round's chunks count only once all are placed."""
        round = self.blend.round
        position = self.next_position if len(self.kv.pending) else self.tokens.last_position
        is_blended = self.blend.selected is not None and self.blend.all_placed
        return position if is_blended or not round.chunks else min(position, round.start)

    def round_after(self, num_computed_tokens: int) -> Round:
        """Return the round to go on with, if so many first tokens have their KV."""
        *earlier, last = self.request.rounds
        return next((round for round in earlier if num_computed_tokens < round.stop), last)

    @property
    def prefill_phase(self) -> Phase:
        """The phase that its blend calls for, when it is admitted and until it decodes."""
        if self.request.encode_only:
            return Phase.ENCODING
        if self.blend.selected is None:
            return Phase.SELECTING
        return Phase.PREFILLING if self.blend.all_placed else Phase.PLACING

    def num_slots_at_admission(self, limits: Limits) -> int:
        """Return how many KV slots it must have to start or resume."""
        if self.request.continuations:  # it goes back to score, so the continuations to come need their slots too
            lengths = (self.tokens.prompt_length + len(ids or ()) - 1 for ids in self.scoring.remaining)
            return max([self.num_kv_tokens, *lengths])
        # An answer that has outgrown its sliding windows is replayed in no more pages than it had.
        return min(self.tokens.last_position + 1, limits.slots_in(self.request.peak_pages(limits)))

    def pending_after(self, num_computed_tokens: int) -> Int[np.ndarray, " pending"]:
        """Return the positions to compute if so many first tokens have their KV, and the chunks will be placed."""
        blend = self.blend
        round = blend.round
        if not round.chunks:
            return read_only(np.arange(num_computed_tokens, self.num_kv_tokens))
        prefix = np.arange(num_computed_tokens, round.start)
        if blend.selected is None:
            return read_only(prefix)
        # The prompt's last token yields the first output, so it is computed even if it is a chunk's or a gap's.
        last_of_prompt = self.tokens.prompt_length - 1
        among_chunks = np.sort(np.concatenate([blend.selected, round.gaps[round.gaps < last_of_prompt]]))
        end = self.num_kv_tokens if blend.in_last_round else self.request.rounds[round.number + 1].start
        after_chunks = np.arange(min(round.stop, last_of_prompt), end)
        return read_only(np.concatenate([prefix, among_chunks, after_chunks]))

    # What happens to it. Each of these can change its phase.

    def admit(self, num_computed_tokens: int) -> None:
        """Start or resume, with so many tokens from the prefix cache."""
        self.blend.start_round(self.round_after(num_computed_tokens).number)
        self.kv.set_pending(self.pending_after(num_computed_tokens))
        self._enter(self.prefill_phase)

    def note_computed(self, count: int) -> None:
        """Record that so many pending positions have their KV. If that ends a round, go on to the next."""
        self.kv.note_computed(count)
        blend = self.blend
        if self.phase is Phase.PREFILLING and not len(self.kv.pending) and not blend.in_last_round:
            blend.start_round(blend.round.number + 1)
            self.kv.set_pending(self.pending_after(blend.round.start))
            self._enter(self.prefill_phase)

    def note_all_placed(self) -> None:
        self._enter(self.prefill_phase)

    def select(
        self,
        round: Round,
        indices: Int[np.ndarray, " selected"],
        scores: Float[np.ndarray, " chunk_tokens"],
        keeps_cached: Bool[np.ndarray, "layers chunk_tokens"] | None,
    ) -> None:
        """Keep the selector's choice among a round's chunk tokens, and if it is running, make those pending."""
        indices = indices[round.positions[indices] < self.tokens.prompt_length - 1]  # the last runs anyway, in full
        self.blend.set_selection(round, indices, scores, keeps_cached)
        if self.phase is Phase.SELECTING:
            self.kv.set_pending(self.pending_after(round.start - len(self.kv.pending)))
            self._enter(self.prefill_phase)

    def add_detail(self, detail: RowDetail) -> None:
        if self.is_beam:
            self.beam_row = detail
        else:
            self.outputs.add_detail(detail)

    def add_prompt_logprobs(self, rows: list[tuple[float, dict[int, float] | None]]) -> None:
        self.outputs.add_prompt_rows(rows)
        if any(isnan(logprob) for logprob, _ in rows):
            self.fail(NAN_MESSAGE)

    def add_scored_rows(self, distributions: Float[np.ndarray, "rows vocabulary"]) -> None:
        self.scoring.add_rows(distributions)
        self.tokens.note_scored(len(distributions))
        if np.isnan(distributions).any():
            self.fail(NAN_MESSAGE)
        elif not len(self.kv.pending):
            self._score_next_or_finish(self.scoring.finish_reason)

    def start_decoding(self, sampled: tuple[int, float]) -> None:
        """Take the (token, logprob) that the last row of its prefill has sampled."""
        self._enter(Phase.DECODING)
        Sequence.append_sampled([self], [sampled], seconds=0)

    @staticmethod
    def append_sampled(sequences: Iterable["Sequence"], sampled: Iterable[tuple[int, float]], seconds: float) -> None:
        """Give each decoding sequence its (token, logprob), from a step that took `seconds`.

        This runs for every token of every answer. So it alone writes the fields of `Tokens` and `Timings` without
        a call, and it leaves the text for whoever asks, unless there are stop strings.
        """
        for sequence, (token, logprob) in zip(sequences, sampled, strict=True):
            if isnan(logprob):
                sequence.fail(NAN_MESSAGE)
                continue
            sequence.timings.decode_seconds += seconds
            if sequence.is_beam:  # the search picks its token, once all beams have their candidates
                sequence._enter(Phase.WAITING_FOR_BEAMS)
                continue
            tokens = sequence.tokens
            tokens.logprobs.append(logprob)
            tokens.last_position = position = tokens.last_position + 1
            tokens.buffer[position] = token
            if sequence.matcher:
                sequence._follow_grammar(sequence.matcher, token)
            elif token in tokens.eos or (tokens.has_stop_strings and tokens.detokenize()):
                sequence._score_next_or_finish("stop")
            elif position == tokens.max_position:
                sequence._score_next_or_finish("length")

    def fork(self) -> None:
        """Start the children at the prompt's last token. One that was preempted replays its answer from there."""
        for child in self.unfinished_children():
            child.blend.inherit(self.blend)
            child.kv.set_pending(read_only(np.arange(self.tokens.last_position, child.num_kv_tokens)))
            child._enter(Phase.PREFILLING)
        self._enter(Phase.FORKED)

    def follow_beam(self, source_ids: np.ndarray, token: int) -> None:
        """Go on as the beam that extends `source_ids` by `token`."""
        self.tokens.replace_with_beam(source_ids, token)
        self.beam_row = None
        self._enter(Phase.DECODING)

    def preempt(self) -> None:
        self.beam_row = None
        self._enter(Phase.WAITING_FOR_PARENT if self.is_child else Phase.WAITING)

    def finish(self, reason: str) -> None:
        """End for this reason, unless it has already ended. It keeps its pages until `State.release`."""
        self.finish_reason = self.finish_reason or reason
        self._enter(Phase.FINISHED)

    def fail(self, error: str, cause: BaseException | None = None) -> None:
        self.finish_reason = "error"
        self.error = error
        self.cause = cause
        self._enter(Phase.FINISHED)

    def _follow_grammar(self, matcher: Matcher, token: int) -> None:
        """Advance the grammar by the token that was just appended. It alone says when the answer is complete."""
        try:
            matcher.advance(token)
        except JblendError as error:
            self.fail(str(error))
            return
        self.sampling_metadata = self.sampling_metadata._replace(token_mask=matcher.mask)
        if matcher.is_complete:
            self._score_next_or_finish("stop")
        elif self.tokens.last_position == self.tokens.max_position:
            self._score_next_or_finish("length")

    def _score_next_or_finish(self, reason: str) -> None:
        """After an answer or a continuation: go back to the prompt's last token if a continuation is left."""
        if not self.scoring.remaining:
            self.finish(reason)
            return
        self._load_next_continuation(reason)
        self.kv.set_pending(read_only(np.arange(self.tokens.last_position, self.num_kv_tokens)))
        self._enter(Phase.PREFILLING)

    def _load_next_continuation(self, finish_reason: str) -> None:
        continuation = self.scoring.start_next(self.tokens.answer, finish_reason)
        self.tokens.rewind(self.request.prompt.ids, continuation)

    def _enter(self, phase: Phase) -> None:
        assert phase in (self.phase, Phase.FINISHED) or phase in TRANSITIONS[self.phase], (self.phase, phase)
        self.phase = phase
