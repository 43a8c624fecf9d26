"""Tokenize the parts of a task's prompt: long text as chunks, the question with its span, and a benchmark's frame."""

import re
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import eq

from jblend.engine import InputProcessor
from jblend.errors import JblendError
from jblend.evaluation.tasks.example import Example
from jblend.text.prompt import Prompt, TokenIds, TokenPrompt
from jblend.text.splitting import split
from jblend.text.tokenizer import Tokenizer

SPLIT_ATTEMPTS = 4
THROUGH_LAST_NEWLINE = re.compile(r"\s*\n")


def span_of_words(before: str, question: str) -> tuple[int, int] | None:
    """Return the (offset, length) in characters of a question that follows `before`, without its outer spaces."""
    words = question.strip()
    return (len(before) + question.index(words), len(words)) if words else None


def cut_at_sentences(text: str, max_tokens: int, tokenizer: Tokenizer) -> list[TokenIds]:
    """Tokenize a text as chunks of up to `max_tokens` that end where paragraphs, or else sentences, do.

    No character is added or lost. Newlines stay with the chunk before them, and a space goes with the next word.
    """
    capacity = max_tokens
    for _ in range(SPLIT_ATTEMPTS):
        chunks = [tokenizer.plain(piece) for piece in _pieces(text, capacity, tokenizer)]
        longest = max(map(len, chunks))
        if longest <= max_tokens:
            break
        # The splitter counts no spaces around a piece, and takes the line ends of wrapped text for spaces.
        capacity = max(capacity * max_tokens // longest - 1, max_tokens // 2)
    return _within_limit(chunks, max_tokens)


def _pieces(text: str, capacity: int, tokenizer: Tokenizer) -> list[str]:
    """Split a text, and give the pieces back the spaces that the splitter trims."""
    cuts = []
    end = 0
    for piece in split(text, capacity, lambda piece: len(tokenizer.plain(piece)), markdown=False):
        end = text.index(piece, end) + len(piece)
        newlines = THROUGH_LAST_NEWLINE.match(text, end)
        cuts.append(newlines.end() if newlines else end)
    return [text[start:stop] for start, stop in pairwise([0, *cuts[:-1], len(text)])]


def _within_limit(chunks: list[TokenIds], max_tokens: int) -> list[TokenIds]:
    """Pass on to the next chunk what a chunk has over the limit, as it may where a long run of spaces follows it."""
    limited = []
    rest: TokenIds = ()
    for chunk in chunks:
        ids = rest + chunk
        limited.append(ids[:max_tokens])
        rest = ids[max_tokens:]
    limited += [rest[start : start + max_tokens] for start in range(0, len(rest), max_tokens)]
    return [ids for ids in limited if ids]


def framed_prompt(example: Example, processor: InputProcessor, max_chunk_tokens: int, max_tokens: int) -> TokenPrompt:
    """Tokenize an example in its benchmark's own prompt. `max_tokens` is the room that its answer needs."""
    tokenizer = processor.tokenizer
    frame = example.frame
    assert tokenizer is not None and frame is not None
    closing = frame.before_question + example.question + frame.after_question
    if frame.is_raw:
        question = tokenizer.raw(closing, opens=False)
        before = tokenizer.raw(frame.before_question, opens=False)
        offset = sum(map(eq, before, question))  # a space at its end may have joined the question's first word
        end = len(tokenizer.raw(frame.before_question + example.question, opens=False))
        span = (offset, min(end, len(question)) - offset)
        prompt = TokenPrompt(tokenizer.raw(frame.opening, opens=True), (), question, span)
    else:
        characters = span_of_words(frame.before_question, example.question)
        # The stand-in document only makes the template part the prefix from the question.
        prompt = processor.tokenize(Prompt(documents=["."], question=closing, question_span=characters))
        prompt = replace(prompt, prefix=prompt.prefix + tokenizer.plain(frame.opening), chunks=())

    if frame.may_shorten:
        room = processor.limits.context - len(prompt.ids) - max_tokens
        if room < 2:
            raise JblendError(
                f"the question has {len(prompt.ids):,} tokens and max_tokens is {max_tokens:,}, which leaves its text "
                f"no room in a context of {processor.limits.context:,}"
            )
        chunks = _cut_to_fit("".join(example.documents), room, max_chunk_tokens, tokenizer)
    else:
        chunks = [ids for text in example.documents for ids in cut_at_sentences(text, max_chunk_tokens, tokenizer)]
    return replace(prompt, chunks=tuple(chunks))


def _cut_to_fit(text: str, room: int, max_chunk_tokens: int, tokenizer: Tokenizer) -> list[TokenIds]:
    """Cut a text into chunks. If it has over `room` tokens, keep half as many of its start and of its end."""
    reach = room * tokenizer.longest_token  # in characters. What lies further in cannot stay, so it is not tokenized
    ids = tokenizer.plain(text[:reach] + text[-reach:] if len(text) > 2 * reach else text)
    head_text = text
    tail: list[TokenIds] = []
    if len(ids) > room:
        head_text = _decode_mid_text(ids[: room // 2], tokenizer)
        tail = cut_at_sentences(_decode_mid_text(ids[room // 2 - room :], tokenizer), max_chunk_tokens, tokenizer)
    head = cut_at_sentences(head_text, max_chunk_tokens, tokenizer)

    # Tokenized apart, the chunks can have a few tokens more. Those go from the middle too.
    chunks = head + tail
    total = sum(map(len, chunks))
    if total <= room:
        return chunks
    middle = sum(map(len, head)) if tail else total // 2
    gap_start = max(middle - (total - room), 0)
    gap_stop = gap_start + total - room
    starts = accumulate(map(len, chunks), initial=0)
    kept = (
        chunk[: max(gap_start - start, 0)] + chunk[max(gap_stop - start, 0) :]
        for chunk, start in zip(chunks, starts, strict=False)
    )
    return [chunk for chunk in kept if chunk]


def _decode_mid_text(ids: TokenIds, tokenizer: Tokenizer) -> str:
    """Return the text of a slice of tokens, without the parts of characters at its ends."""
    return tokenizer.decode(ids).strip("\ufffd")
