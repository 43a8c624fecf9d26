"""The figures in docs/tools.md: answers under a JSON schema beside free ones, and what their masks cost."""

import json
from time import perf_counter, thread_time

import jsonschema

from jblend import Engine, Prompt, Sampling

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANSWERS = 200
FREE_EVERY = 10
SCHEMA = {
    "type": "object",
    "properties": {
        "vessel": {"type": "string", "maxLength": 16},
        "hour": {"type": "integer", "minimum": 0, "maximum": 23},
        "daily": {"type": "boolean"},
    },
    "required": ["vessel", "hour", "daily"],
    "additionalProperties": False,
}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
PROMPT = Prompt(question="The ferry Marigold leaves at 12 every day. Give that as JSON.")


def main() -> None:
    engine = Engine.from_pretrained(MODEL)
    started = perf_counter()
    engine.input_processor.answer_forms.prepare()
    print(f"indexing the vocabulary: {perf_counter() - started:.2f} s")
    started = perf_counter()
    grammar = engine.input_processor.make_request(PROMPT, Sampling(response_format=RESPONSE_FORMAT)).grammar
    assert grammar is not None
    print(f"making the first request: {1000 * (perf_counter() - started):.1f} ms")

    free = {seed: Sampling(16, temperature=1, seed=seed) for seed in range(0, ANSWERS, FREE_EVERY)}
    solo = [engine.generate(PROMPT, sampling).token_ids for sampling in free.values()]
    constrained = []
    neighbours = []
    for seed in range(ANSWERS):
        constrained.append(
            engine.submit(PROMPT, Sampling(48, temperature=1, seed=seed, response_format=RESPONSE_FORMAT))
        )
        if seed in free:
            neighbours.append(engine.submit(PROMPT, free[seed]))
    engine.run()

    answers = [handle.result() for handle in constrained]
    finished = [answer.text for answer in answers if answer.finish_reason == "stop"]
    validator = jsonschema.Draft202012Validator(SCHEMA)
    valid = sum(validator.is_valid(json.loads(text)) for text in finished)
    print(f"{len(finished)} of {ANSWERS} finished, {valid} are valid, and {len(set(finished))} are distinct")
    unchanged = sum(handle.result().token_ids == ids for handle, ids in zip(neighbours, solo, strict=True))
    print(f"{unchanged} of {len(solo)} free answers equal their solo runs")

    started = thread_time()
    for answer in answers:
        matcher = grammar.start()
        for token in answer.token_ids:
            matcher.advance(token)
    tokens = sum(len(answer.token_ids) for answer in answers)
    print(f"a mask on the host: {1e6 * (thread_time() - started) / tokens:.0f} microseconds a token")


if __name__ == "__main__":
    main()
