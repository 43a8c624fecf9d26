"""Tool calls: their formats, reading them out of replies, and forcing them."""

import json
import logging
from pathlib import Path

import jsonschema
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.messages.completion import as_record
from jblend.text.answer_grammars import answer_grammar
from jblend.text.call_format import CallFormat, Marker, find_call_format
from jblend.text.grammar import GrammarCompiler, allowed_tokens
from jblend.text.stream import ToolCallStream
from jblend.text.tokenizer import Tokenizer
from jblend.text.tool_calls import CallParser
from tests import tiny

REAL = Path(__file__).parents[2] / "shared/checkpoints"
# Both define `#/$defs/x`, each in its own way.
SCHEMAS = {
    "lamp": {
        "type": "object",
        "properties": {"on": {"$ref": "#/$defs/x"}},
        "required": ["on"],
        "additionalProperties": False,
        "$defs": {"x": {"type": "boolean"}},
    },
    "fan": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"to": {"$ref": "#/$defs/x"}},
        "required": ["to"],
        "additionalProperties": False,
        "$defs": {"x": {"enum": [1, 2, 3]}},
    },
}
LAMP = '{"name": "lamp", "arguments": {"on": true}}'
FAN = '{"name": "fan", "arguments": {"to": 2}}'
BOTH = [("lamp", {"on": True}), ("fan", {"to": 2})]
QUESTION = [{"role": "user", "content": "Hi"}]


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]


def template(calls, hint=""):
    """The tiny model's template, which also lists the tools' names, and writes a message's calls by `calls`."""
    turn = "{% if m.tool_calls %}" + calls + "{% else %}{{ m.content }}{% endif %}" if calls else "{{ m.content }}"
    names = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}" + hint
    return names + tiny.TEMPLATE.replace("{{ m.content | trim }}", turn)


# Each family's way of writing calls, its added tokens with whether they are special, and a reply with both calls.
FAMILIES = {
    "qwen": (
        template("{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"),
        {"<tool_call>": False, "</tool_call>": False},
        f"<tool_call>\n{LAMP}\n</tool_call>\n<tool_call>\n{FAN}\n</tool_call>",
    ),
    "markers of plain text": (
        template("{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"),
        {},
        f"<call>{LAMP}</call><call>{FAN}</call>",
    ),
    "mistral": (
        template("[TOOL_CALLS] {{ m.tool_calls | map(attribute='function') | list | tojson }}"),
        {"[TOOL_CALLS]": True},
        f"[TOOL_CALLS] [{LAMP}, {FAN}]",
    ),
    "granite": (template("", "Use <|tool_call|>."), {"<|tool_call|>": True}, f"<|tool_call|>[{LAMP}, {FAN}]"),
    "llama": (
        template("{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
        {"<|python_tag|>": True},
        f"<|python_tag|>{LAMP}; {FAN}".replace("arguments", "parameters"),
    ),
}


def save_tokenizer(folder, source, added):
    path = str(tiny.save_tokenizer(folder, source) / "tokenizer.json")
    made = tokenizers.Tokenizer.from_file(path)
    made.add_tokens([tokenizers.AddedToken(text, special=is_special) for text, is_special in added.items()])
    made.save(path)
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_tokenizer(tiny.save(tmp_path_factory.mktemp("tools")), source, added)
        for name, (source, added, _) in FAMILIES.items()
    }


@pytest.fixture(scope="module")
def readers(folders):
    return {name: Reader(folder) for name, folder in folders.items()}


class Reader:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.format = find_call_format(self.tokenizer.pretrained)

    def read(self, reply, allows_several=True):
        """Stream a reply a token at a time, and return its text and calls. The text must only grow."""
        stream = ToolCallStream(self.tokenizer, (), [1], CallParser(self.format, frozenset(SCHEMAS), allows_several))
        self.streamed = ""
        for token in self.tokenizer.raw(reply, opens=True):
            stream.push(token)
            assert stream.text.startswith(self.streamed)
            self.streamed = stream.text
        stream.close()
        assert stream.text.startswith(self.streamed)
        return stream.text, [(call.name, call.arguments) for call in stream.tool_calls or ()]

    def is_allowed(self, reply, schema=None):
        grammar = answer_grammar(schema, SCHEMAS, self.format, allows_several=True)
        matcher = GrammarCompiler(self.tokenizer, 264, frozenset([2])).compile(grammar, "it").start()
        for token in self.tokenizer.raw(reply, opens=True):
            if matcher.is_complete or token not in allowed_tokens(matcher.mask):
                return False
            matcher.advance(token)
        return matcher.is_complete or 2 in allowed_tokens(matcher.mask)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_calls_are_read_and_none_is_streamed(readers, family):
    reply = FAMILIES[family][2]
    assert readers[family].read(reply) == ("", BOTH)
    assert readers[family].read(reply, allows_several=False) == ("", BOTH[:1])
    if family != "llama":
        assert readers[family].read("Sure é.\n\n" + reply) == ("Sure é.", BOTH)
        assert readers[family].streamed == "Sure é."


@pytest.mark.parametrize("family", FAMILIES)
def test_the_grammar_allows_each_familys_calls_or_else_the_json_answer(readers, family):
    reader = readers[family]
    reply = FAMILIES[family][2].removeprefix("<|python_tag|>").partition(";")[0]
    for schema in (None, SCHEMAS["fan"]):
        assert reader.is_allowed(reply, schema)
        assert not reader.is_allowed(reply.replace("true", "2"), schema)
        assert reader.is_allowed('{"to": 1}', schema) == bool(schema)


@pytest.mark.parametrize(
    "body",
    [
        LAMP[:-1],
        LAMP + " and",
        LAMP.replace("lamp", "other"),
        LAMP.replace("true", "NaN"),
        LAMP.replace("true", '"\\ud800"'),
        '{"name": ["lamp"]}',
        '{"name": "lamp", "arguments": [1]}',
        "[]",
        pytest.param("[" * 2000, id="deep"),
    ],
)
def test_a_malformed_call_stays_text_beside_a_good_one(readers, body):
    bad = f"A <tool_call>{body}</tool_call>"
    assert readers["qwen"].read(bad + " ") == (bad + " ", [])
    assert readers["qwen"].read(f"{bad}<tool_call>{FAN}</tool_call> B") == (bad + " B", BOTH[1:])


@pytest.mark.parametrize(
    "body, arguments",
    [
        ('{"name": "lamp"}', {}),
        ('{"arguments": "{\\"on\\": true}", "name": "lamp"}', {"on": True}),
        ('{"name": "lamp", "arguments": {"on": "</tool_call><tool_call>"}}', {"on": "</tool_call><tool_call>"}),
    ],
)
def test_calls_are_read_in_the_other_ways_that_models_write_them(readers, body, arguments):
    for closing in ("</tool_call>", ""):
        assert readers["qwen"].read(f"<tool_call>{body}{closing}") == ("", [("lamp", arguments)])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("reply", ["a <b> [c] " + LAMP, '{"answer": 1}', f"[{LAMP}]"])
def test_text_without_a_marker_streams_as_it_comes(readers, family, reply):
    assert readers[family].read(reply) == (reply, [])
    assert readers[family].streamed == reply


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_streamed_text_only_grows_whatever_the_reply(readers, family, data):
    _, added, reply = FAMILIES[family]
    pieces = [*added, reply, reply[:3], reply[:-3], LAMP, "<call>", " ", "\n", "é", "{", ";"]
    readers[family].read("".join(data.draw(st.lists(st.sampled_from(pieces), max_size=5))))


@pytest.mark.parametrize(
    "model, family", [("Qwen2.5-7B-Instruct", "qwen"), ("Qwen3-4B", "qwen"), ("Llama-3.2-1B-Instruct", "llama")]
)
def test_real_templates_give_their_familys_format(readers, tmp_path, model, family):
    if not (REAL / model).exists():
        pytest.skip("the real templates are not here")
    source = json.loads((REAL / model / "tokenizer_config.json").read_text())["chat_template"]
    assert Reader(save_tokenizer(tmp_path, source, FAMILIES[family][1])).format == readers[family].format


def test_calls_that_are_not_json_have_no_format(tmp_path):
    source = template("{% set f = m.tool_calls[0].function %}<function={{ f.name }}>{{ f.arguments | tojson }}")
    assert Reader(save_tokenizer(tmp_path, source, {})).format is None


def check_calls(answer):
    assert (answer.finish_reason, answer.text) == ("stop", "")
    for call in answer.tool_calls:
        jsonschema.validate(call.arguments, SCHEMAS[call.name])
        assert call.id.isalnum() and len(call.id) == 9
    assert len({call.id for call in answer.tool_calls}) == len(answer.tool_calls)
    return [call.name for call in answer.tool_calls]


@pytest.mark.parametrize("family", ["qwen", "granite", "llama", "a template that ignores tools"])
def test_forced_calls_are_valid_under_their_tools_schemas(folders, folder, family):
    engine = Engine.from_pretrained(folders.get(family, folder), **tiny.SETTINGS | {"pages": 160})
    prompt = Prompt.from_messages(QUESTION, tools=TOOLS)

    def names(**options):
        done = engine.generate(prompt, Sampling(280, temperature=5, seed=2, n=4, **options))
        return [check_calls(answer) for answer in done.answers if answer.finish_reason != "length"]

    assert names(tool_choice={"type": "function", "function": {"name": "fan"}}) == [["fan"]] * 4
    assert {tuple(each) for each in names(tool_choice="required", parallel_tool_calls=False)} == {("lamp",), ("fan",)}
    assert (max(map(len, names(tool_choice="required"))) > 1) == (family in ("qwen", "granite"))


@pytest.fixture(scope="module")
def qwen(folders):
    return Engine.from_pretrained(folders["qwen"], **tiny.SETTINGS)


def test_a_call_that_the_model_chooses_is_read_unless_the_choice_is_none(qwen, monkeypatch):
    reply = "Sure.\n" + FAMILIES["qwen"][2]
    prompt = Prompt.from_messages(QUESTION, tools=TOOLS)
    script = [*qwen.tokenize(prompt).ids, *qwen.input_processor.tokenizer.raw(reply, opens=True), 2]
    run = qwen._loop.backend.run

    def scripted(plan):
        result = run(plan)
        result.decoded[:] = [(script[position + 1], -1.0) for position in plan.decodes.positions]
        result.tokens.update({each.sequence_id: (script[each.positions[-1] + 1], -1.0) for each in plan.computes})
        return result

    monkeypatch.setattr(qwen._loop.backend, "run", scripted)
    record = json.loads(json.dumps(as_record(qwen.generate(prompt), scores=False)))
    assert (record["text"], [(call["name"], call["arguments"]) for call in record["tool_calls"]]) == ("Sure.", BOTH)
    assert "".join(qwen.stream(prompt)) == "Sure."
    done = qwen.generate(prompt, Sampling(tool_choice="none"))
    assert (done.text, done.tool_calls) == (reply, None)


def test_a_call_goes_back_into_the_conversation_and_the_next_has_another_id(qwen):
    sampling = Sampling(200, tool_choice="required", parallel_tool_calls=False)
    (first,) = qwen.generate(Prompt.from_messages(QUESTION, tools=[tool("ping")]), sampling).tool_calls
    call = {"id": first.id, "type": "function", "function": {"name": first.name, "arguments": first.arguments}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": first.id, "content": "pong"})
    (second,) = qwen.generate(Prompt.from_messages(messages, tools=[tool("ping")]), sampling).tool_calls
    assert (first.name, first.arguments) == (second.name, second.arguments) == ("ping", {}) and first.id != second.id


def test_a_template_that_ignores_tools_answers_as_without_them_and_says_so_once(new_engine, caplog):
    engine = new_engine()
    want = engine.generate(Prompt.from_messages(QUESTION), Sampling(8))
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert engine.generate(Prompt.from_messages(QUESTION, tools=TOOLS), Sampling(8)).token_ids == want.token_ids
    assert caplog.text.count("shows it no tools") == 1


@pytest.mark.parametrize(
    "tools, options, message",
    [
        (TOOLS, {"tool_choice": "any"}, "tool_choice must be"),
        (None, {"tool_choice": "required"}, "tool_choice forces a call, and the prompt has no tools"),
        (TOOLS, {"tool_choice": {"type": "function", "function": {"name": "lam"}}}, "tool_choice: .*mean lamp"),
        (TOOLS, {"tool_choice": "required", "beams": 2}, "tool_choice does not work with beams"),
        (TOOLS, {"parallel_tool_calls": 1}, "parallel_tool_calls must be"),
        ([tool("a"), tool("a")], {}, r"tools\[1\].function.name is 'a', which an earlier"),
        ([tool('a"')], {}, r"tools\[0\].function.name must be"),
        ([tool("a", {"type": "string"})], {}, r"tools\[0\].function.parameters must be"),
        ([tool(f"a{number}") for number in range(257)], {}, "tools has 257 entries"),
        ([tool("a", {"description": "a" * 200_000})], {}, "tools has over 200,000 characters"),
        ([*TOOLS, tool("a", {"$ref": "#/no"})], {"tool_choice": "required"}, "tools: the parameters of a cannot be"),
    ],
)
def test_bad_tools_and_choices_are_refused_by_name(qwen, tools, options, message):
    with pytest.raises(JblendError, match="^" + message):
        qwen.submit(Prompt.from_messages(QUESTION, tools=tools), Sampling(**options))


def test_granites_call_is_read_behind_the_text_that_it_writes_for_its_marker():
    parser = CallParser(CallFormat(Marker("<|tool_call|>", 9, True), is_list=True), frozenset({"get_weather"}), True)
    reply = '<tool_call>[{"arguments": {"city": "Boston"}, "name": "get_weather"}]'  # as the real 1B-A400M wrote it
    for written, special_openings in ((reply, []), (reply.removeprefix("<tool_call>"), [0]), (reply, [0])):
        text, (call,) = parser.parse(written, special_openings, [])
        assert (text, call.name, call.arguments) == ("", "get_weather", {"city": "Boston"})
    assert {parser.settled_text(f"Sure.{reply[:size]}", []) for size in range(len(reply))} == {"Sure."}
