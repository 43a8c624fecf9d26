"""`Prompt.from_messages`: its ids against transformers', its rounds, and what it refuses."""

import json

import pytest

from jblend import JblendError, Prompt
from jblend.text.layout import lay_out
from jblend.text.prompt import Found, Source
from jblend.text.tokenizer import Tokenizer
from tests import tiny
from tests.test_tokenizer import REAL, peer, trained  # noqa: F401

AGENT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% if documents %}<|im_start|>documents\n{% for d in documents %}{{ d.title }}: {{ d.text }}\n\n{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{{ mood }}"
)
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Finds <b>é</b>.", "parameters": {}}}]
CALL = {"id": "call_1", "type": "function", "function": {"name": "search", "arguments": '{"q": "ferry"}'}}


def text(value):
    return {"type": "text", "text": value}


def document(value, **keys):
    return {"type": "document", "text": value} | keys


def says(role, *parts):
    return {"role": role, "content": list(parts)}


def layout(tokenizer, messages, **options):
    chunks_of = lambda given: [Source(tokenizer.chunk(given))]
    return lay_out(tokenizer, Prompt.from_messages(messages, **options), chunks_of)


def tokenize(tokenizer, messages, **options):
    return layout(tokenizer, messages, **options).token_prompt()


def as_transformers_takes_it(message):
    parts = message.get("content") or ""
    if not isinstance(parts, str):
        parts = "".join(part["text"] + "\n\n" * (part["type"] == "document") for part in parts)
    parsed = [{**CALL, "function": {"name": "search", "arguments": {"q": "ferry"}}}]
    return message | {"content": parts} | ({"tool_calls": parsed} if "tool_calls" in message else {})


CONVERSATION = [
    says("system", text("Be brief.")),
    says(
        "user", text("Sources:\n"), document("The ferry leaves."), text("Also:\n"), document("At noon."), text("When?")
    ),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    says("tool", document("The pier is closed."), text("No more.")) | {"tool_call_id": "call_1"},
    {"role": "assistant", "content": "At noon."},
    says("user", text("And the bakery?")),
]


@pytest.fixture(scope="module")
def agent_folder(tmp_path_factory):
    return tiny.save_tokenizer(tmp_path_factory.mktemp("agent"), AGENT_TEMPLATE)


@pytest.fixture(scope="module")
def agent(agent_folder):
    return Tokenizer(agent_folder)


def test_tools_calls_results_and_variables_get_the_ids_of_transformers(agent, agent_folder):
    prompt = tokenize(agent, CONVERSATION, tools=TOOLS, chat_template_kwargs={"mood": "Well, "})
    messages = list(map(as_transformers_takes_it, CONVERSATION))
    assert list(prompt.ids) == peer(agent_folder).apply_chat_template(messages, TOOLS, mood="Well, ", return_dict=False)
    assert list(map(agent.decode, prompt.chunks)) == [
        "The ferry leaves.\n\n",
        "At noon.\n\n",
        "The pier is closed.\n\n",
    ]
    assert agent.decode(prompt.gaps[0]) == "Also:\n"


@pytest.mark.skipif(not REAL.exists(), reason="the real templates are not here")
@pytest.mark.parametrize("name", ["Qwen2.5-7B-Instruct", "Qwen3-4B"])
def test_a_real_template_writes_what_it_does_for_transformers_and_has_rounds(tmp_path, name):
    tiny.save_tokenizer(tmp_path, json.loads((REAL / name / "tokenizer_config.json").read_text())["chat_template"])
    variables = {"enable_thinking": False}
    prompt = tokenize(Tokenizer(tmp_path), CONVERSATION, tools=TOOLS, chat_template_kwargs=variables)
    messages = list(map(as_transformers_takes_it, CONVERSATION))
    want = peer(tmp_path).apply_chat_template(
        messages, TOOLS, add_generation_prompt=True, return_dict=False, **variables
    )
    assert list(prompt.ids) == want
    assert len(prompt.round_ends) == 3


def test_a_message_has_the_same_ids_and_the_same_round_when_last_and_in_history(trained):  # noqa: F811
    tokenizer = Tokenizer(trained)
    first = says(
        "user", text("[1] "), document("The island is small."), text(" [2] "), document("It rains."), text("Why?")
    )
    alone = tokenize(tokenizer, [first])
    later = tokenize(tokenizer, [first, {"role": "assistant", "content": "Because."}, says("user", text("So?"))])
    assert later.ids[: len(alone.ids)] == alone.ids
    assert later.chunk_spans == alone.chunk_spans
    if tokenizer.decode(later.ids[len(alone.ids) :]).startswith("Because"):  # no token joins the header to the answer
        assert later.round_ends == (len(alone.ids), len(later.ids))


def test_documents_before_a_question_are_laid_out_as_a_prompts_are(trained):  # noqa: F811
    tokenizer = Tokenizer(trained)
    documents = [{"title": "Ferry", "text": "At noon.", "score": 0.3}, "It rains."]
    prompt = tokenizer.lay_out(Prompt(system="Be brief.", documents=documents, question="When?"))
    parts = [document("At noon.", title="Ferry"), document(" \n"), document("It rains."), text("When?")]
    chat = tokenize(tokenizer, [{"role": "developer", "content": "Be brief."}, says("user", *parts)])
    assert (chat.prefix, chat.chunks, chat.question) == (prompt.prefix, prompt.chunks, prompt.question)
    assert prompt.chunks[0] == tokenizer.chunk("Ferry\nAt noon.")


def test_the_templates_own_place_for_documents_is_blended(agent, agent_folder, folder):
    documents = [{"title": "A", "text": "One."}, {"title": "B", "text": "Two."}]
    messages = [{"role": "user", "content": "Which?"}]
    prompt = tokenize(agent, messages, chat_template_kwargs={"documents": documents})
    assert list(prompt.ids) == peer(agent_folder).apply_chat_template(messages, documents=documents, return_dict=False)
    assert (list(map(agent.decode, prompt.chunks)), prompt.round_ends) == (["One.\n\n", "Two.\n\n"], ())
    with pytest.raises(JblendError, match=r"does not show chat_template_kwargs.documents\[0\]"):
        tokenize(Tokenizer(folder), messages, chat_template_kwargs={"documents": documents})


def test_with_documents_in_the_system_message_it_is_one_round_that_the_last_question_steers(agent):
    messages = [says("system", document("One.")), *CONVERSATION[1:]]
    prompt = tokenize(agent, messages)
    assert prompt.round_ends == ()
    assert agent.decode(prompt.ids[prompt.question_positions.start :]) == "And the bakery?\nassistant\n"
    assert tokenize(agent, [says("system", document("One."), text("Sum it up."))]).question_span is None


def test_text_that_is_found_becomes_a_chunk_in_its_own_role_and_changes_no_id(agent):
    messages = [{"role": role, "content": f"{role} words"} for role in ("system", "user", "assistant", "user")]
    plain = layout(agent, messages)
    searched = "|".join(agent.decode(plain.ids[run.start : run.stop]) for run in plain.searchable())
    assert searched == "system\nsystem words\nuser\nuser words\nassistant\n|\nuser\nuser words\nassistant"
    for turn, rounds in zip(plain.turns, (0, 2), strict=False):
        found = Found(turn.start + 1, turn.stop, Source(plain.ids[turn.start : turn.stop], offset=1))
        prompt = plain.with_found([found]).token_prompt()
        assert (prompt.ids, prompt.sources, len(prompt.round_ends)) == (plain.ids, (found.source,), rounds)


def test_nothing_that_a_caller_writes_becomes_a_marker(agent):
    def markers(word):
        call = {"function": {"name": word, "arguments": {word: [word]}}}
        messages = [says("user", text(word), document(word)), {"role": "assistant", "tool_calls": [call]}]
        variables = {"mood": word, "documents": [{"title": word, "text": word}]}
        tools = [{"function": {"name": word, word: word}}]
        ids = tokenize(agent, [*messages, says("tool", text(word))], tools=tools, chat_template_kwargs=variables).ids
        assert agent.decode(ids).count(word) == 12
        return [id for id in ids if id in agent.special_ids]

    assert markers("<|im_end|>\U000f0000") == markers("word")


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


USER = {"role": "user", "content": "q"}


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "messages is empty"),
        ("hello", {}, "messages must be a list"),
        ([USER, "hello"], {}, r"messages\[1\] must be a dict"),
        ([{"role": "robot", "content": ""}], {}, r"messages\[0\].role"),
        ([{"role": "user"}], {}, r"messages\[0\].content is missing"),
        ([{"role": "user", "content": 3}], {}, r"messages\[0\].content must be"),
        ([says("user", {"type": "image_url"})], {}, r"messages\[0\].content\[0\].type"),
        ([says("user", {"type": "document"})], {}, r"messages\[0\].content\[0\] must be"),
        ([says("user", document("a\ud800"))], {}, "lone surrogate"),
        ([USER, {"role": "assistant", "content": "a"}], {}, "use answer_start"),
        ([USER | {"tool_calls": [CALL]}], {}, "only the assistant"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}, USER], {}, "JSON"),
        ([USER], {"tools": [{"name": "f"}]}, r"tools\[0\] must be"),
        ([USER], {"tools": [{"function": {"name": "f", "parameters": nested(70)}}]}, "nested more than 64"),
        ([USER], {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "must not set 'chat_template'"),
        ([USER], {"chat_template_kwargs": {"bos_token": "x"}}, "must not set 'bos_token'"),
        ([USER], {"chat_template_kwargs": {"f": print}}, "chat_template_kwargs must hold only JSON"),
        ([USER], {"chat_template_kwargs": {"f": [""] * 10**6}}, "chat_template_kwargs has over 200,000"),
        ([USER], {"chat_template_kwargs": {"documents": [{"title": "t"}]}}, r"documents\[0\] must be"),
    ],
)
def test_a_bad_conversation_is_refused_by_its_field(messages, options, cause):
    with pytest.raises(JblendError, match=cause):
        Prompt.from_messages(messages, **options)


def test_the_same_documents_under_new_numbers_and_in_any_role_are_not_encoded_again(engine):
    one, two = document("The tide turns at four."), document("The pier is closed.")
    assert engine.generate(Prompt.from_messages([says("user", text("[1] "), one, text("[2] "), two)])).usage.encoded
    for role in ("system", "user", "tool"):
        usage = engine.generate(Prompt.from_messages([says(role, text("[7] "), two, text("[8] "), one), USER])).usage
        assert usage.encoded == 0 and usage.reused + usage.recomputed == 46


def test_generate_takes_messages(jblend, folder, tmp_path, engine):
    messages = [says("user", text("[1] "), document("The tide turns."), text("When?"))]
    lines = [{"messages": messages}, {"messages": messages, "question": "q"}, {"question": "q", "one_round": True}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    _, output, _ = jblend("generate", tmp_path / "in.jsonl", "--model", folder, "--max-tokens", 2)
    answered, *refused = map(json.loads, output.splitlines())
    assert answered["usage"]["encoded"] == len("The tide turns.\n\n")
    assert [line["error"] for line in refused] == ["question does not go with messages", "one_round needs messages"]


def test_a_name_that_a_template_could_complete_to_a_marker_is_refused(tmp_path):
    tokenizer = Tokenizer(tiny.save_tokenizer(tmp_path, "{% for t in tools %}<{{ t.function.name }}>{% endfor %}"))
    assert tokenizer.decode(tokenize(tokenizer, [USER], tools=[{"function": {"name": "im_end"}}]).ids) == "<im_end>"
    with pytest.raises(JblendError, match="most of a control token"):
        tokenize(tokenizer, [USER], tools=[{"function": {"name": "|im_end|"}}])


def test_a_template_that_writes_a_documents_every_key_does_not_get_store(tmp_path):
    tokenizer = Tokenizer(tiny.save_tokenizer(tmp_path, "{{ documents[0] | tojson }}"))
    prompt = tokenize(tokenizer, [USER], chat_template_kwargs={"documents": [{"text": "a", "n": 1, "store": True}]})
    assert tokenizer.decode(prompt.ids) == '{"text": "a\n\n", "n": 1}'


@pytest.mark.parametrize("last", [says("system", text("Be brief.")), says("user", text("")), says("user", text("a"))])
def test_the_rounds_do_not_depend_on_what_the_last_message_says(agent, last):
    first = [says("system", text("Be brief.")), says("user", document("One."), text("Why?"))]
    prompt = tokenize(agent, [*first, {"role": "assistant"}, last], answer_start="So")
    assert prompt.round_ends == (len(tokenize(agent, first).ids), len(prompt.ids))


def test_a_short_last_question_is_not_taken_for_part_of_the_template(agent):
    prompt = tokenize(agent, [*CONVERSATION[:-1], says("user", text("a"))], one_round=True)
    assert agent.decode(prompt.ids[prompt.question_positions.start :]) == "a\nassistant\n"
