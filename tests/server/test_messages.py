"""Documents anywhere in a chat, and separators."""

from threading import Event

import pytest

from jblend import Engine, Prompt, Sampling
from jblend.server.options import ServerOptions
from jblend.server.preprocessor import Preprocessor
from jblend.server.protocol import ChatBody, CompletionBody
from tests import tiny
from tests.server.conftest import (
    BAKERY,
    ENGINE,
    FERRY,
    SEPARATOR,
    assert_says,
    chat,
    document,
    text,
    user,
)

pytestmark = pytest.mark.xdist_group("server")
TEMPLATE = (
    "{% for d in documents or () %}<{{ d.title }}|{{ d.url }}>{{ d.text }}\n\n{% endfor %}"
    "{% for t in tools or () %}has {{ t.function.name }};{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }}={{ c.function.name }}({{ c.function.arguments.to }}){% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ reasoning_effort }}"
    "{% if enable_thinking is false %}!{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Gives a body's prompt, and the text of that, under a template that shows all that it is given."""
    folder = tiny.save_tokenizer(tiny.save(tmp_path_factory.mktemp("template")), TEMPLATE)
    processor = Engine.from_pretrained(folder, **tiny.SETTINGS).input_processor
    preprocessor = Preprocessor(processor, ServerOptions(name="tiny", separator=SEPARATOR))

    def read(**body):
        (request,) = preprocessor.chat_requests(ChatBody(**body), Event())
        shown = processor.tokenizer.decode(request.prompt.ids, keep_special=True)
        return request.prompt, shown.replace("<|im_start|>", "[").replace("<|im_end|>", "]")

    return read


@pytest.mark.parametrize("one_round", [False, True])
def test_documents_in_any_role_are_answered_as_by_the_python_api(client, python, one_round):
    def messages(ferry):
        return [
            *user([text("[1] "), ferry, text("When?")]),
            {"role": "assistant", "content": "Noon."},
            {"role": "tool", "tool_call_id": "a", "content": [document(BAKERY, title="Bread", score=1), text("ok")]},
        ]

    done = python.generate(Prompt.from_messages(messages(document(FERRY)), one_round=one_round), Sampling(12))
    reply = chat(client, messages(document(id=7)), one_round=one_round)
    assert_says(reply.choices[0], done)
    assert reply.usage.prompt_tokens_breakdown["reused"] == done.usage.reused > 0


def test_a_chat_of_only_a_system_message_is_answered(client, python):
    messages = [{"role": "system", "content": [text("List the places: "), document(FERRY)]}]
    assert_says(chat(client, messages).choices[0], python.generate(Prompt.from_messages(messages), Sampling(12)))


def test_the_template_gets_tools_calls_results_and_its_variables(read):
    call = {"id": "c1", "index": 0, "type": "function", "function": {"name": "go", "arguments": '{"to": "pier"}'}}
    messages = [
        {"role": "user", "content": "Hi", "name": "ann"},
        {"role": "assistant", "content": None, "refusal": "No."},
        *user("Go"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "go", "tool_call_id": "c1", "content": "Done"},
    ]
    tools = [{"type": "function", "function": {"name": "go"}}]
    _, shown = read(messages=messages, documents=["Doc"], tools=tools, tool_choice="none", reasoning_effort="none")
    assert (
        shown == "has go;[user:Hi][assistant:No.][user:Doc\n\nGo][assistant:c1=go(pier)][toolgoc1:Done][assistantnone!"
    )


def test_documents_in_the_templates_own_place_are_blended(read):
    documents = [{"title": "Ferry", "url": "f.md", "text": FERRY}, BAKERY]
    prompt, shown = read(messages=user("When?"), chat_template_kwargs={"documents": documents})
    assert shown == f"<Ferry|f.md>{FERRY}\n\n<|>{BAKERY}\n\n[user:When?][assistant"
    assert list(map(len, prompt.chunks)) == [len(FERRY) + 2, len(BAKERY) + 2]


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_a_message_with_separators_is_the_same_when_it_is_last_and_when_it_is_history(read, role):
    message = {"role": role, "content": SEPARATOR.join([FERRY + " ", "", BAKERY, "When?"])}
    first, shown = read(messages=[message])
    later, _ = read(messages=[message, {"role": "assistant", "content": "Noon."}, *user("And?")])
    assert shown == f"[{role}:{FERRY}\n\n{BAKERY}\n\nWhen?][assistant"
    assert later.ids[: len(first.ids)] == first.ids and later.chunks == first.chunks
    assert len(first.chunks) == (0 if role == "system" else 2)


def test_what_separators_mark_off_is_never_stored_and_what_is_stored_still_hits(new_engine, tmp_path):
    def encoded_and_stored(body):
        make = preprocessor.chat_requests if isinstance(body, ChatBody) else preprocessor.completion_requests
        (handle,) = engine.run_requests(make(body.model_copy(update={"max_tokens": 1, "temperature": 0}), Event()))
        engine.flush()
        return handle.usage.encoded, len(list(tmp_path.glob("chunks/*/*.safetensors")))

    new_engine(**ENGINE, store=tmp_path).add_documents([FERRY])
    engine = new_engine(**ENGINE, store=tmp_path)
    preprocessor = Preprocessor(engine.input_processor, ServerOptions(name="tiny", separator=SEPARATOR))
    ill, poor = (SEPARATOR.join([question, FERRY, "Answer:"]) for question in ("Am I ill?", "Am I poor?"))
    assert encoded_and_stored(ChatBody(messages=user(ill))) == (len("Am I ill?\n\n"), 1)
    assert encoded_and_stored(CompletionBody(prompt=SEPARATOR + poor)) == (len("Am I poor?\n\n"), 1)
    assert encoded_and_stored(CompletionBody(prompt="?", documents=[{"text": "Not this.", "store": False}]))[1] == 1
    assert encoded_and_stored(ChatBody(messages=user([document("But this."), text("?")])))[1] == 2
