"""Turn a request's `response_format`, `tools` and `tool_choice` into its grammar and its parser of calls."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from jblend import errors
from jblend.errors import JblendError
from jblend.messages.request import Request, Sampling
from jblend.text.answer_grammars import answer_grammar
from jblend.text.answer_options import Schema, require_exact_numbers, response_schema
from jblend.text.call_format import CallFormat, find_call_format
from jblend.text.grammar import Grammar, GrammarCompiler
from jblend.text.tokenizer import Tokenizer
from jblend.text.tool_calls import CallParser

log = logging.getLogger(__name__)

NO_CALL_FORMAT = (
    "this model's chat template shows it no tools, or has a form of calls that jblend cannot read, so with "
    'tool_choice "auto" it answers in text; "required" or a named tool forces a call'
)


class AnswerForms:
    """Gives one model's requests the form that their answers must have. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, eos: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._compiler = GrammarCompiler(tokenizer, vocabulary, eos) if tokenizer else None
        self._has_warned = False

    def prepare(self) -> None:
        """Do now what would make the first request with a grammar hold up the others."""
        if self._compiler:
            self._compiler.prepare()

    def apply(self, request: Request, tools: Mapping[str, Schema]) -> Request:
        """Return the request with its grammar and its parser. `tools` has each one's schema, by name."""
        sampling = request.sampling
        tools = _callable_tools(tools, sampling)
        is_forced = sampling.tool_choice not in ("auto", "none")
        if not tools and sampling.response_format is None:
            return request
        field = "tool_choice" if is_forced or sampling.response_format is None else "response_format"
        if self._tokenizer is None:
            raise JblendError(f"{field} needs text, and this model has no tokenizer.json")
        if tools and not is_forced and self._call_format is None:
            self._warn_once()
            tools = {}

        parser = None
        if tools:
            allows_several = sampling.parallel_tool_calls and isinstance(sampling.tool_choice, str)
            parser = CallParser(self._call_format or CallFormat(), frozenset(tools), allows_several)
        if not is_forced and sampling.response_format is None:
            return replace(request, call_parser=parser)

        if sampling.beams > 1:
            raise JblendError(f"{field} does not work with beams; draw several samples with n")
        if sampling.ignore_eos:
            raise JblendError(f"{field} ends an answer when that is complete, so it does not work with ignore_eos")
        schema = None if is_forced or sampling.response_format is None else response_schema(sampling.response_format)
        require_exact_numbers("response_format", schema)
        require_exact_numbers("tools", list(tools.values()))
        grammar = self._compile(schema, tools, parser)
        without_stops = replace(sampling, stop=(), stop_token_ids=())  # they would cut the JSON short
        return replace(request, sampling=without_stops, grammar=grammar, call_parser=parser)

    def _compile(self, schema: Schema | None, tools: Mapping[str, Schema], parser: CallParser | None) -> Grammar:
        """Compile an answer's grammar. If that fails, compile its parts, so that the error names the one at fault."""
        assert self._compiler is not None
        compile = self._compiler.compile
        call_format = parser.format if parser else CallFormat()
        lark = answer_grammar(schema, tools, call_format, allows_several=bool(parser and parser.allows_several))
        try:
            return compile(lark, "tools" if schema is None else "response_format")
        except JblendError:
            for name, arguments in tools.items():
                compile(answer_grammar(arguments, {}, call_format, False), f"tools: the parameters of {name}")
            raise

    @cached_property
    def _call_format(self) -> CallFormat | None:
        assert self._tokenizer is not None
        return find_call_format(self._tokenizer.pretrained)

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(NO_CALL_FORMAT)


def _callable_tools(schemas: Mapping[str, Schema], sampling: Sampling) -> Mapping[str, Schema]:
    """Return the tools that `tool_choice` lets the answer call."""
    choice = sampling.tool_choice
    if choice == "none":
        return {}
    if choice != "auto" and not schemas:
        raise JblendError("tool_choice forces a call, and the prompt has no tools")
    if isinstance(choice, str):
        return schemas
    name = choice["function"]["name"]
    with errors.prefixed("tool_choice"):
        errors.require_known("tool", [name], schemas)
    return {name: schemas[name]}
