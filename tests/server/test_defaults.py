"""Fields that change nothing, and sampling defaults from a generation_config.json."""

import json
from threading import Event

import pytest

from jblend import JblendError
from jblend.config.settings import Settings
from jblend.server.generation_config import read_generation_config
from jblend.server.options import ServerOptions, read_options
from jblend.server.preprocessor import Preprocessor
from jblend.server.protocol import ChatBody, CompletionBody
from tests import tiny
from tests.server.conftest import FERRY, user

pytestmark = pytest.mark.xdist_group("server")
OPTIONS = ServerOptions.parse("", {"name": "tiny"})


@pytest.fixture(scope="module")
def processor(new_engine):
    return new_engine().input_processor


def test_what_clients_add_to_a_body_a_message_or_a_document_changes_nothing(processor):
    reply = {"role": "assistant", "content": "Yes?"}
    replayed = reply | {"refusal": None, "audio": None, "function_call": None, "tool_calls": [], "parsed": {"a": 1}}
    replayed |= {"reasoning_content": "Hm.", "annotations": [{"type": "url_citation"}], "id": 4, "name": "bot"}
    bare = {"messages": [*user("Hi"), reply, *user("When?")], "documents": [FERRY], "seed": 1}
    full = bare | {"messages": [*user("Hi"), replayed, *user("When?")]}
    full |= {"documents": [{"text": FERRY, "score": 0.9, "metadata": {"page": 3}, "suffix": ".md"}]}
    full |= {"chat_id": "c", "prediction": {"type": "content", "content": "At"}, "function_call": "none", "echo": False}
    full |= {"use_beam_search": False, "length_penalty": 1.0, "skip_special_tokens": True, "min_tokens": 0}
    preprocessor = Preprocessor(processor, OPTIONS)
    plain, decorated = (preprocessor.chat_requests(ChatBody(**body), Event()) for body in (bare, full))
    assert plain == decorated


def test_a_generation_config_fills_in_only_what_a_request_leaves_out_and_only_if_asked(processor, tmp_path):
    tiny.save(tmp_path)
    table = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_new_tokens": 7, "do_sample": True, "pad_token_id": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(table))

    def sampling(location, **fields):
        preprocessor = Preprocessor(processor, OPTIONS, read_generation_config(location, str(tmp_path), Settings()))
        (chat,) = preprocessor.chat_requests(ChatBody(messages=user("?"), **fields), Event())
        (completion,) = preprocessor.completion_requests(CompletionBody(prompt="?", **fields), Event())
        given = chat.sampling
        return given.temperature, given.top_k, given.top_p, given.max_tokens, completion.sampling.max_tokens

    assert sampling(None) == (1, None, 1, 301, 16)
    assert sampling("auto") == sampling(str(tmp_path), top_k=None) == (0.6, 20, 0.9, 7, 7)
    assert sampling("auto", temperature=1, top_k=-1, max_tokens=9) == (1, None, 0.9, 9, 9)
    (tmp_path / "greedy.json").write_text('{"do_sample": false, "temperature": 0.6}')
    (tmp_path / "serve.toml").write_text('generation_config = "greedy.json"')
    assert sampling(read_options("tiny", tmp_path / "serve.toml", {}).generation_config)[0] == 0
    (tmp_path / "generation_config.json").write_text('{"top_p": 3}')
    with pytest.raises(JblendError, match=r"generation_config\.json: top_p must be less than or equal to 1"):
        sampling("auto")
    (tmp_path / "generation_config.json").unlink()
    assert sampling("auto") == sampling(None)
    with pytest.raises(JblendError, match=r"generation_config\.json"):
        sampling(str(tmp_path))
