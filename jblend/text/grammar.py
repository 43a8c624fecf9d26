"""Constrained decoding: compile a grammar with llguidance, and say which tokens it allows next."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import UInt32

from jblend.errors import JblendError
from jblend.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MASK_BITS = 32  # token i is allowed if bit i % 32 of word i // 32 is set
CACHED_GRAMMARS = 32
MAX_REASON_CHARACTERS = 300
# llguidance follows `$ref`s by recursion, with about 5 KB of stack a level, and an overflow kills the process.
# A schema of `MAX_SCHEMA_CHARACTERS` can chain 20,000 levels. Only the part that is used takes memory.
COMPILE_STACK_BYTES = 256 * 2**20
_STACK_SIZE_LOCK = threading.Lock()

TokenMask = UInt32[np.ndarray, " words"]


def mask_words(vocabulary: int) -> int:
    """Return the length of a token mask."""
    return -(-vocabulary // MASK_BITS)


def allowed_tokens(mask: TokenMask) -> np.ndarray:
    """Return the ids that a mask allows."""
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


class Matcher:
    """One answer's place in its grammar.

    Attributes:
        mask: The tokens that may come next. It is replaced and never changed, so a plan can hold it.
        is_complete: Whether the answer is valid, and nothing more can follow.
    """

    def __init__(self, matcher: "LLMatcher", mask: TokenMask, field: str) -> None:
        self._matcher = matcher
        self._field = field
        self.mask = mask
        self.is_complete = False

    def advance(self, token: int) -> None:
        """Take a token, and compute the next mask. Raises `JblendError` if the grammar cannot go on."""
        self._matcher.consume_token(token)
        if not self._matcher.is_stopped():
            self.mask = _next_mask(self._matcher, len(self.mask))
        if self._matcher.is_error():
            raise JblendError(f"{self._field} could not be followed to the answer's end: {_reason(self._matcher)}")
        self.is_complete = self._matcher.is_stopped()


class Grammar(NamedTuple):
    """A compiled grammar. Requests share it, and each answer follows it with a `Matcher` of its own."""

    unused_matcher: "LLMatcher"
    first_mask: TokenMask
    field: str  # of the request, for messages

    def start(self) -> Matcher:
        return Matcher(self.unused_matcher.deep_copy(), self.first_mask, self.field)


class GrammarCompiler:
    """Compiles grammars over one model's vocabulary, and keeps the latest. Any thread may use it.

    llguidance releases the GIL while it compiles, limits the work of that and of each mask, and fetches no `$ref`.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos: frozenset[int]) -> None:
        self._tokens = _Vocabulary(tokenizer, vocabulary, eos)
        self._words = mask_words(vocabulary)
        self.compile = lru_cache(CACHED_GRAMMARS)(self._compile)

    def prepare(self) -> None:
        """Index the vocabulary now, and not for the first grammar. This holds the GIL for up to a second."""
        self._tokens.indexed()

    def _compile(self, lark: str, field: str) -> Grammar:
        """Compile a grammar in llguidance's Lark syntax. An error names `field`."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = _on_a_deep_stack(partial(LLMatcher, self._tokens.indexed(), lark, log_level=0, limits=limits))
        first_mask = _next_mask(matcher, self._words)
        if matcher.is_error():
            raise JblendError(f"{field} cannot be enforced: {_reason(matcher)}")
        return Grammar(matcher, first_mask, field)


class _Vocabulary:
    """A model's tokens, with the attributes that llguidance's `TokenizerWrapper` reads.

    Their bytes are those that an answer's text gets. An id past the tokenizer's last has none, and is never allowed.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._eos = sorted(id for id in eos if id < size)
        self._lock = threading.Lock()
        self._indexed: LLTokenizer | None = None
        self.tokens: list[bytes] = []
        self.eos_token_id = self._eos[0] if self._eos else None  # without one, llguidance adds its own at the end
        self.special_token_ids = sorted(
            {*tokenizer.markers.texts, *self._eos}
        )  # only a grammar that names one allows it

    def indexed(self) -> "LLTokenizer":
        """Return llguidance's trie of the tokens, which the first call builds."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._indexed is None:
                self.tokens = [self._tokenizer.token_bytes(id) for id in range(self._size)]
                self._indexed = LLTokenizer(TokenizerWrapper(self), eos_token=self._eos or None)
            return self._indexed

    def __call__(self, text: str) -> list[int]:
        """Tokenize text that a grammar forces, so that the model gets it as it would have written it."""
        ids = list(self._tokenizer.plain(text))
        spelled = b"".join(self.tokens[id] for id in ids if id < self._size)
        if spelled == text.encode():
            return ids
        return self.indexed().greedy_tokenize(text)  # a normalizer has changed it


def _on_a_deep_stack(compile: "Callable[[], LLMatcher]") -> "LLMatcher":
    """Call a function in a new thread with a stack of `COMPILE_STACK_BYTES`, and wait for it."""
    result: Future[LLMatcher] = Future()

    def run() -> None:
        try:
            result.set_result(compile())
        except BaseException as error:  # as a panic in Rust is
            result.set_exception(error)

    with _STACK_SIZE_LOCK:  # Python sets the size for all threads that start meanwhile
        usual_size = threading.stack_size(COMPILE_STACK_BYTES)
        try:
            threading.Thread(target=run, name="jblend-grammar").start()
        finally:
            threading.stack_size(usual_size)
    return result.result()


def _next_mask(matcher: "LLMatcher", words: int) -> TokenMask:
    return np.frombuffer(matcher.compute_bitmask(), np.uint32, words)


def _reason(matcher: "LLMatcher") -> str:
    """Return llguidance's error without its place in our grammar, its listing of that, or a backtrace."""
    message = re.split(r"\n *\d+ \| |<state>|<non-verbose|<backtrace>", matcher.get_error())[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    unfetched = re.match(r"Resource '(?:json-schema:///)?(.*?)' is not present", message)
    if unfetched:
        message = f"the $ref {unfetched[1]} is outside the schema"
    if message.startswith("NoExtension"):
        message = "no token can come next"
    message = message.partition(" Enable '")[0]  # an option that would let invalid answers through
    return " ".join(message.split())[:MAX_REASON_CHARACTERS]
