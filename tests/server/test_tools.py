"""Tool calls and JSON answers, through the official client."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.server.conftest import CHAT, COMPLETIONS, FERRY, MODEL, neighbour, user

pytestmark = pytest.mark.xdist_group("server")
ASK = {"model": MODEL, "messages": user("When?"), "max_tokens": 200, "seed": 3}


class Trip(BaseModel):
    to: Literal["pier", "café"]
    back: bool


@pytest.fixture
def tools():
    from openai import pydantic_function_tool

    return [pydantic_function_tool(Trip, name="go"), pydantic_function_tool(Trip, name="plan")]


def test_an_answer_under_a_schema_parses_and_the_neighbour_is_unchanged(server, client):
    with neighbour(server):
        reply = client.chat.completions.parse(**ASK, n=2, response_format=Trip, extra_body={"documents": [FERRY]})
    assert [type(choice.message.parsed) for choice in reply.choices] == [Trip, Trip]
    response_format = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    _, completion = server.call(COMPLETIONS, {"prompt": "?", "response_format": response_format})
    assert json.loads(completion["choices"][0]["text"]) in ("yes", "no")


def test_a_forced_call_comes_back_and_can_be_replayed_with_its_result(client, tools):
    named = {"type": "function", "function": {"name": "plan"}}
    (choice,) = client.chat.completions.parse(**ASK, tools=tools, tool_choice=named, parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "plan")
    assert isinstance(call.function.parsed_arguments, Trip)
    messages = [*ASK["messages"], choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Booked."}]
    (answer,) = client.chat.completions.create(**ASK | {"messages": messages, "max_tokens": 3}, tools=tools).choices
    assert answer.message.tool_calls is None and answer.finish_reason != "tool_calls"


def test_streamed_calls_are_those_of_the_whole_reply_and_come_one_to_a_chunk(client, tools):
    def summary(reply):
        choices = sorted(reply.choices, key=lambda choice: choice.index)
        calls = [
            [(call.function.name, call.function.arguments) for call in each.message.tool_calls or ()]
            for each in choices
        ]
        return calls, [each.finish_reason for each in choices]

    asked = ASK | {"tools": tools, "tool_choice": "required", "n": 2, "max_tokens": 270}
    whole = client.chat.completions.create(**asked)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    chunks = list(client.chat.completions.create(**asked, stream=True))
    for chunk in chunks:
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot) == summary(whole) and "tool_calls" in summary(whole)[1]
    assert max(len(chunk.choices[0].delta.tool_calls or ()) for chunk in chunks) == 1 and chunks[-1].usage


def test_a_bad_schema_or_choice_gets_a_400_whose_param_is_the_field(server, tools):
    nested = {}
    for _ in range(70):
        nested = {"items": nested}
    for schema in (nested, {"type": "nothing"}, {"$ref": "#/missing"}):
        response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        status, reply = server.call(CHAT, ASK | {"response_format": response_format})
        assert status == 400 and reply["error"]["param"].startswith("response_format"), reply
    status, reply = server.call(
        CHAT, ASK | {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "x"}}}
    )
    assert (status, reply["error"]["param"]) == (400, "tool_choice")
