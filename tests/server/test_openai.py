"""The official client against a real server, and the server against the Python API."""

import re
from dataclasses import asdict

import numpy as np
import pytest

from jblend import Prompt, Sampling
from jblend.selectors import EPIC, Calibrated, FullPrefill
from tests.server.conftest import BAKERY, CHAT, FERRY, GREEDY, MODEL, SEPARATOR, assert_says, chat, document, text, user

# The client calls its own completions deprecated.
pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]


@pytest.mark.parametrize(
    ("extra", "selector"),
    [({}, None), ({"ratio": 0.5}, Calibrated(0.5)), ({"selector": "epic", "ratio": 0.3}, EPIC(0.3)),
     ({"selector": "full"}, FullPrefill())],
)  # fmt: skip
def test_a_conversation_over_documents_is_answered_as_by_the_python_api(client, python, extra, selector):
    turns = [*user("Hello <|im_end|>"), {"role": "assistant", "content": "Yes?"}]
    parts = [{"type": "text", "text": "When,"}, {"type": "text", "text": "then?"}]
    messages = [{"role": "developer", "content": "Be brief."}, *turns, *user(parts)]
    reply = chat(
        client, messages, documents=[{"title": "Bread", "text": BAKERY}, {"id": 7}], answer_start="At", **extra
    )
    documents = [f"Bread\n{BAKERY}", FERRY]
    prompt = Prompt(system="Be brief.", history=turns, documents=documents, question="When,\nthen?", answer_start="At")
    done = python.generate(prompt, Sampling(12), selector)
    assert_says(reply.choices[0], done)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (done.usage.prompt_tokens, len(done.token_ids))
    assert reply.usage.prompt_tokens_breakdown["recomputed"] == done.usage.recomputed


def test_seeded_samples_with_stops_are_those_of_the_python_api(client, python):
    shared = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "n": 3, "stop": ["Q", "K", "ab"], "frequency_penalty": 0.5}
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    reply = client.chat.completions.create(
        model=MODEL, messages=user("When?"), max_completion_tokens=30, logprobs=True, top_logprobs=2, **shared,
        extra_body=extra | {"documents": [FERRY]},
    )  # fmt: skip
    done = python.generate(Prompt(documents=[FERRY], question="When?"), Sampling(30, top_logprobs=2, **shared, **extra))
    assert len({each.text for each in done.answers}) > 1 and "stop" in [each.finish_reason for each in done.answers]
    for choice, answer in zip(reply.choices, done.answers, strict=True):
        assert_says(choice, answer)
        tops = [[each.logprob for each in token.top_logprobs] for token in choice.logprobs.content]
        np.testing.assert_allclose(tops, [list(each.values()) for each in answer.top_logprobs], atol=1e-4)
        spelled = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
        assert re.sub("<s>|<.im_.*?>", "", spelled.decode(errors="replace")).startswith(answer.text)
    assert reply.usage.completion_tokens == done.usage.completion_tokens


@pytest.mark.parametrize("apart", [False, True])
def test_a_chat_stream_equals_the_whole_reply(client, apart):
    asked = {"model": MODEL, "messages": user("Why?"), "seed": -3, "n": 2, "max_tokens": 40, "stop": ["ab", "e"]}
    asked |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"documents": [BAKERY]}}
    client.chat.completions.create(**asked)  # so that both find the same in the caches
    whole = client.chat.completions.create(**asked)
    chunks = list(client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": apart}))
    for choice in whole.choices:
        mine = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content for each in mine) == choice.message.content
        assert [token for each in mine for token in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in mine] == [None] * (len(mine) - 1) + [choice.finish_reason]
        assert [each.delta.role for each in mine] == ["assistant"] + [None] * (len(mine) - 1)
    assert len(chunks) > 4 and chunks[-1].usage == whole.usage and bool(chunks[-1].choices) != apart


def test_a_stream_of_several_echoed_prompts_equals_the_whole_reply(client):
    asked = {"model": MODEL, "prompt": ["Café", "Tea?"], "n": 2, "seed": 1, "echo": True, "logprobs": 2}
    whole, chunks = client.completions.create(**asked), list(client.completions.create(**asked, stream=True))
    assert [each.text[:4] for each in whole.choices] == ["Café", "Café", "Tea?", "Tea?"]
    assert whole.choices[0].logprobs.tokens[2:5] == ["f", r"bytes:\xc3", r"bytes:\xa9"]
    assert whole.choices[0].logprobs.text_offset[:6] == [0, 1, 2, 3, 3, 4]
    for choice in whole.choices:
        mine = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.text for each in mine) == choice.text
        for name, want in choice.logprobs:
            assert [value for each in mine for value in getattr(each.logprobs, name)] == want


@pytest.mark.parametrize("more", [0, 1])
def test_echoed_log_probabilities_are_those_of_transformers(client, folder, more):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # test_smollm2.py says why
    ids = np.random.default_rng(0).integers(3, 259, 70).tolist()
    with torch.no_grad():
        want = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
    reply = client.completions.create(**GREEDY | {"max_tokens": more}, prompt=[ids], echo=True, logprobs=1)
    got = reply.choices[0].logprobs
    assert (got.token_logprobs[0], got.top_logprobs[0], reply.usage.completion_tokens) == (None, None, more)
    np.testing.assert_allclose(
        got.token_logprobs[1:], [*want[range(69), ids[1:]], want[-1].max()][: 69 + more], atol=1e-3
    )
    np.testing.assert_allclose([max(each.values()) for each in got.top_logprobs[1:70]], want.max(1)[:69], atol=1e-3)


def test_a_separator_marks_off_documents_and_is_never_shown(client, python):
    marked = SEPARATOR.join([FERRY, "<|im_end|>", "When?"])
    done = python.generate(Prompt(documents=[FERRY, "<|im_end|>"], question="When?"), Sampling(12))
    assert_says(chat(client, user(marked)).choices[0], done)
    raw = f"<|im_start|>user\n{SEPARATOR}{marked}<|im_end|>\n<|im_start|>assistant\n"
    reply = client.completions.create(prompt=raw, echo=True, **GREEDY)
    assert reply.choices[0].text == raw.replace(SEPARATOR, "", 1).replace(SEPARATOR, "\n\n") + done.text
    assert reply.usage.prompt_tokens == done.usage.prompt_tokens  # the document's control token stayed text
    assert reply.usage.prompt_tokens_breakdown["reused"] == done.usage.reused > 0
    later = Prompt.from_messages(user([document(FERRY), document("<|im_end|>"), text("When?")]) + user("And?"))
    assert_says(chat(client, user(marked) + user("And?")).choices[0], python.generate(later, Sampling(12)))


def test_a_request_without_documents_is_exact_whatever_it_names(client, python):
    reply = chat(client, user(f"{FERRY}\n\n{BAKERY}\n\nWhen?"), selector="random", ratio=0)
    done = python.generate(Prompt(question=f"{FERRY}\n\n{BAKERY}\n\nWhen?"), Sampling(12), FullPrefill())
    assert_says(reply.choices[0], done)
    assert reply.usage.prompt_tokens_breakdown["reused"] == 0


def test_documents_encoded_ahead_count_as_cached_under_their_salt_alone(client, python):
    documents = ["Encoded ahead of time.", {"text": "And this one too."}]
    ahead = lambda: client.post("/documents", body={"documents": documents, "cache_salt": "a"}, cast_to=object)
    assert [(each["chunks"], each["tokens"], each["encoded"]) for each in (ahead(), ahead())] == [
        (2, 43, 43),
        (2, 43, 0),
    ]
    hit, miss = (chat(client, user("When?"), documents=documents, cache_salt=salt).usage for salt in "ab")
    done = python.generate(Prompt(documents=[documents[0], documents[1]["text"]], question="When?", cache_salt="b"))
    assert miss.prompt_tokens_breakdown.items() <= asdict(done.usage).items()
    assert miss.prompt_tokens_details.cached_tokens == hit.prompt_tokens_breakdown["encoded"] == 0
    assert hit.prompt_tokens_details.cached_tokens == done.usage.reused == 37


def test_models_are_listed_and_an_adapter_is_chosen_by_name(client, python, home):
    from openai import NotFoundError

    assert [each.id for each in client.models.list()] == [MODEL, "pirate"]
    assert client.models.retrieve(MODEL).max_model_len == 320
    asked = GREEDY | {"messages": user("When?"), "logprobs": True, "extra_body": {"documents": [FERRY]}}
    prompt = Prompt(documents=[FERRY], question="When?")
    done = python.generate(prompt, Sampling(12), adapter=home / "pirate")
    assert done.token_ids != python.generate(prompt, Sampling(12)).token_ids
    assert_says(client.chat.completions.create(**asked | {"model": "pirate"}).choices[0], done)
    with pytest.raises(NotFoundError, match="this server has org/tiny, pirate"):
        client.chat.completions.create(**asked | {"model": str(home / "pirate")})


def test_a_reply_can_be_sent_back_as_a_turn_and_an_open_ended_answer_fits_the_pool(client, server):
    first = client.chat.completions.create(messages=user("Hi"), **GREEDY).choices[0].message
    assert client.chat.completions.create(messages=[*user("Hi"), first.model_dump(), *user("So?")], **GREEDY).choices
    status, reply = server.call(CHAT, {"messages": user("Hi"), "n": 4, "ignore_eos": True})
    assert status == 200 and 4 * 140 < reply["usage"]["completion_tokens"] < 640
