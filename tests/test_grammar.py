"""Answers under `response_format`, checked by the jsonschema package."""

import json
import string
import threading
import time
from dataclasses import replace
from functools import reduce
from http.server import BaseHTTPRequestHandler, HTTPServer

import jax
import jsonschema
import numpy as np
import pytest

from jblend import Engine, JblendError, Sampling
from jblend.host.clock import SimulatedClock
from jblend.selectors import FullPrefill
from jblend.simulation.backend import SimulatedBackend
from jblend.text.answer_grammars import answer_grammar
from jblend.text.call_format import CallFormat
from jblend.text.grammar import GrammarCompiler, allowed_tokens
from jblend.text.tokenizer import Tokenizer
from tests import tiny
from tests.cli.test_generate import TINY
from tests.scheduler.world import MACHINE
from tests.test_tokenizer import save_llama2_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": -5, "maximum": 300},
        "s": {"type": "string", "maxLength": 3},
        "k": {"type": "array", "items": {"$ref": "#/$defs/kind"}, "maxItems": 2},
    },
    "required": ["n", "s"],
    "additionalProperties": False,
    "$defs": {"kind": {"enum": ["é", None]}},
}
PROMPT = tiny.prompt(0, (9, 12))


def under(schema, max_tokens=90, **options):
    return Sampling(max_tokens, response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **options)


def check(answer, schema=SCHEMA):
    assert answer.finish_reason == "stop"
    jsonschema.validate(json.loads(answer.text), schema)


def test_200_sampled_answers_are_valid_and_their_free_neighbours_are_unchanged(new_engine):
    engine = new_engine(max_sequences=16, pages=120)
    filters = [{}, {"top_k": 200}, {"top_p": 0.9}, {"min_p": 0.1}, {"repetition_penalty": 2}]
    free = [Sampling(20, temperature=seed % 2, seed=seed, **filters[seed % 5]) for seed in range(20)]
    solo = [engine.generate(tiny.prompt(seed, (9,)), each).token_ids for seed, each in enumerate(free)]
    constrained = []
    neighbours = []
    for seed in range(200):
        constrained.append(engine.submit(PROMPT, under(SCHEMA, 60, temperature=1.5, seed=seed, **filters[seed % 5])))
        if seed % 10 == 0:
            neighbours.append(engine.submit(tiny.prompt(seed // 10, (9,)), free[seed // 10]))
    engine.run()
    finished = [each.completion for each in constrained if each.completion.finish_reason != "length"]
    for answer in finished:
        check(answer)
    assert len({answer.text for answer in finished}) > 150
    assert [each.completion.token_ids for each in neighbours] == solo
    assert engine.stats.preemptions > 0


def test_greedy_takes_the_best_allowed_token_and_reports_the_models_own_logprobs(engine):
    done = engine.generate(PROMPT, under({"type": "string", "pattern": "^[a-z]{6}$"}, logits=True, top_logprobs=1))
    letters = np.array(engine.input_processor.tokenizer.plain(string.ascii_lowercase))
    first = done.text.index('"') + 1
    assert done.token_ids[first:-1] == letters[done.logits[first:-1, letters].argmax(1)].tolist()
    assert [next(iter(top)) for top in done.top_logprobs] == done.logits.argmax(1).tolist() != done.token_ids
    scored = engine.score(PROMPT, done.token_ids)
    np.testing.assert_allclose(done.logprobs, scored[np.arange(len(scored)), done.token_ids], atol=1e-4)


def test_samples_follow_the_grammar_apart_and_a_stream_gives_the_same_text(engine):
    sampling = under(SCHEMA, temperature=1, seed=3)
    answers = engine.generate(PROMPT, replace(sampling, n=3)).answers
    for answer in answers:
        check(answer)
    assert len({answer.text for answer in answers}) == 3
    assert "".join(engine.stream(PROMPT, sampling)) == answers[0].text


def test_steps_that_fail_and_are_repeated_change_nothing(engine, monkeypatch):
    sampling = under(SCHEMA, temperature=1, seed=4)
    want = engine.generate(PROMPT, sampling)
    backend = engine._loop.backend
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda plan: (run(plan), run(plan))[1])
    assert engine.generate(PROMPT, sampling).token_ids == want.token_ids


def test_the_simulated_back_end_keeps_to_the_masks(engine):
    processor = engine.input_processor
    clock = SimulatedClock()
    backend = SimulatedBackend(processor.config, processor.limits, MACHINE, clock)
    check(Engine.from_backend(backend, processor, clock, trace=0).generate(PROMPT, under(SCHEMA)))


def test_a_grammar_compiles_nothing_and_only_its_own_steps_upload_masks(engine, monkeypatch):
    engine.generate(PROMPT, Sampling(3))
    compiles = engine.stats.compiles
    uploads = []
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda array, *rest: uploads.append(array.dtype) or put(array, *rest))
    done = engine.generate(PROMPT, under({"type": "boolean"}))
    assert (engine.stats.compiles, uploads) == (compiles, [np.uint32] * len(done.token_ids))
    uploads.clear()
    engine.generate(PROMPT, Sampling(3, response_format={"type": "text"}))
    assert not uploads


def test_only_the_grammar_ends_an_answer(engine):
    quote = engine.input_processor.tokenizer.plain('"')
    check(engine.generate(PROMPT, under(SCHEMA, stop=[":", "n"], stop_token_ids=quote)))
    whole = engine.generate(PROMPT, under(SCHEMA))
    assert engine.generate(PROMPT, under(SCHEMA, len(whole.token_ids))).finish_reason == "stop"
    assert engine.generate(PROMPT, under(SCHEMA, len(whole.token_ids) - 1)).finish_reason == "length"


def test_a_number_ends_at_an_eos_and_json_object_is_an_object(engine):
    answers = engine.generate(PROMPT, under({"type": "integer"}, temperature=9, seed=0, n=4)).answers
    for answer in answers:
        check(answer, {"type": "integer"})
        assert answer.token_ids[-1] == tiny.CONFIG["eos_token_id"]
    assert engine.generate(PROMPT, Sampling(3, response_format={"type": "json_object"})).text.lstrip()[0] == "{"


def test_an_error_in_mid_answer_fails_that_request_alone(engine):
    # Each of the enum's objects is an item of one row of the parser, which has room for 2,000.
    crowded = {"anyOf": [{"const": [[number]]} for number in range(2100)]}
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}, crowded], "minItems": 2}
    want = engine.generate(PROMPT, Sampling(30)).token_ids
    failing = engine.submit(PROMPT, under(schema))
    neighbour = engine.submit(PROMPT, Sampling(30))
    engine.run()
    assert failing.completion.finish_reason == "error" and failing.completion.token_ids
    assert failing.completion.error.startswith("response_format could not be followed to the answer's end: ")
    assert neighbour.completion.token_ids == want


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: Sampling(response_format="json"), " must be an object"),
        (lambda: Sampling(response_format={"type": "xml"}), r"\.type must be"),
        (lambda: Sampling(response_format={"type": "json_schema"}), r"\.json_schema must be"),
        (lambda: under([]), r"\.json_schema\.schema must be"),
        (lambda: under({"const": float("nan")}), " must hold only JSON"),
        (lambda: under({"const": "\ud800"}), " is not valid Unicode"),
        (lambda: under({"enum": [0] * 10**7}), " has over 200,000 characters"),
        (lambda: under({"enum": [10**9] * 10**5}), " has over 200,000 characters"),
        (lambda: under({"properties": dict.fromkeys(map(str, range(1001)), True)}), " has an object of over 1,000"),
        (lambda: under(nested(70)), " is nested over 64"),
        (lambda: under({"type": "thing"}), " cannot be enforced: Invalid type: thing$"),
        (lambda: under({"type": "integer", "minimum": 3, "maximum": 1}), " cannot be enforced: Unsatisfiable"),
        (lambda: under({"uniqueItems": True, "x-guidance": {"lenient": True}}), " cannot be enforced: .*uniqueItems"),
        (lambda: under(SCHEMA, beams=2), " does not work with beams"),
        (lambda: under(SCHEMA, ignore_eos=True), " .* does not work with ignore_eos"),
    ],
)
def test_a_bad_format_is_refused_by_name(engine, make, message):
    with pytest.raises(JblendError, match="^response_format" + message):
        engine.submit(PROMPT, make())


def test_a_model_without_a_tokenizer_refuses_a_format(tmp_path):
    engine = Engine.from_pretrained(tiny.save(tmp_path, tokenizer=False), **tiny.SETTINGS)
    with pytest.raises(JblendError, match=r"^response_format needs text"):
        engine.generate(PROMPT, under(SCHEMA), FullPrefill())


def test_a_ref_outside_the_schema_is_not_fetched(engine, tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            for address in (f"http://127.0.0.1:{server.server_port}/schema.json", (tmp_path / "schema.json").as_uri()):
                with pytest.raises(JblendError, match=r"the \$ref .*schema.json is outside the schema"):
                    engine.submit(PROMPT, under({"$ref": address}))
        finally:
            server.shutdown()
    assert not requests


def test_a_long_chain_of_refs_does_not_overflow_the_stack(engine):
    def link(number):
        return reduce(lambda inner, _: {"items": inner}, range(50), {"$ref": f"#/$defs/{number + 1}"})

    definitions = {str(number): link(number) for number in range(50)} | {"50": {}}
    schema = {"type": "null", "$defs": definitions, "items": link(0)}
    assert json.loads(engine.generate(PROMPT, under(schema)).text) is None


def test_other_threads_run_while_a_schema_compiles(engine):
    optional = {"type": "object", "properties": {f"key{number}": {"type": "null"} for number in range(1000)}}
    sampling = under({"anyOf": [optional, optional | {"required": ["key9"]}]})
    thread = threading.Thread(target=engine.input_processor.make_request, args=(PROMPT, sampling))
    times = [time.perf_counter()]
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        times.append(time.perf_counter())
    assert np.diff(times).max() < (times[-1] - times[0]) / 2


def test_generate_takes_a_format_on_a_line(jblend, folder, tmp_path):
    line = {"question": "Hi", "max_tokens": 90, "response_format": under(SCHEMA).response_format}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    status, output, _ = jblend("generate", tmp_path / "in.jsonl", "--model", folder, *TINY)
    record = json.loads(output)
    jsonschema.validate(json.loads(record["text"]), SCHEMA)
    assert not status and "tool_calls" not in record


class TestMasks:
    @staticmethod
    def after(tokenizer, schema, text, vocabulary=264, eos=(2,)):
        lark = answer_grammar(schema, {}, CallFormat(), allows_several=False)
        matcher = GrammarCompiler(tokenizer, vocabulary, frozenset(eos)).compile(lark, "it").start()
        for token in tokenizer.plain(text):
            assert token in allowed_tokens(matcher.mask)
            matcher.advance(token)
        return matcher

    def test_a_string_takes_no_special_token_and_no_padding(self, folder):
        allowed = allowed_tokens(self.after(Tokenizer(folder), {"type": "string"}, '"').mask)
        assert allowed.min() >= len(tiny.CONTROLS) and allowed.max() < 259 and len(allowed) > 100

    @pytest.mark.parametrize("eos", [(), (2,), (0, 2, 263)])
    def test_every_eos_ends_a_number_and_an_object_needs_none(self, folder, eos):
        tokenizer = Tokenizer(folder)
        allowed = allowed_tokens(self.after(tokenizer, {"type": "integer"}, "12", eos=eos).mask)
        assert set(allowed[allowed < 264]) == {*eos, *tokenizer.plain(string.digits)}
        assert self.after(tokenizer, {"type": "object"}, "{}", eos=eos).is_complete

    @pytest.mark.parametrize("space", [" ", "\n" + " " * 20])
    def test_white_space_is_bounded(self, folder, space):
        tokenizer = Tokenizer(folder)
        allowed = allowed_tokens(self.after(tokenizer, {"type": "object"}, "{" + space).mask)
        assert set(allowed) == set(tokenizer.plain('"}'))

    def test_sentencepiece_may_open_with_its_space_and_spell_bytes(self, tmp_path):
        tokenizer = Tokenizer(save_llama2_tokenizer(tmp_path, None, legacy=True))
        for text in ('"to on é"', ' "to on é"'):
            assert self.after(tokenizer, {"const": "to on é"}, text, vocabulary=384).is_complete

    def test_forced_text_is_spelled_as_it_is_where_the_tokenizer_would_normalize_it(self, tmp_path):
        path = tiny.save_tokenizer(tmp_path) / "tokenizer.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "NFC"}}))
        tokenizer = Tokenizer(tmp_path)
        matcher = self.after(tokenizer, {"const": "e\u0301!"}, '"')
        ids = []
        while not matcher.is_complete:
            ids.append(allowed_tokens(matcher.mask).item())
            matcher.advance(ids[-1])
        assert tokenizer.decode(ids) == 'e\u0301!"'


def test_a_number_that_would_be_rounded_is_refused(engine):
    schema = {"type": "json_schema", "json_schema": {"schema": {"items": {"enum": [1, 2**53 + 1]}}}}
    with pytest.raises(JblendError, match="response_format lists the number 9007199254740993"):
        engine.generate(tiny.prompt(0), Sampling(4, response_format=schema))
