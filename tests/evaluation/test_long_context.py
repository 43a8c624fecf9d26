"""LongBench v2 and RULER: prompts and scores, worked out from their authors' scripts."""

import re
from itertools import chain
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jblend import Engine, JblendError
from jblend.evaluation import evaluate
from jblend.evaluation.official import official_score
from jblend.evaluation.tasks.tokenizing import cut_at_sentences
from tests import tiny
from tests.evaluation.test_task_sources import sweep, task

V2 = {"_id": "x", "question": " Who? ", "answer": "B", "context": " Ann sang. Bob ran. "}
V2 |= {f"choice_{letter}": name for letter, name in zip("ABCD", ("Ann", "Bob ", "Cy", "Di"), strict=True)}
V2_PROMPT = (
    "<|im_start|>user\nPlease read the following text and answer the question below.\n\n<text>\n{}\n</text>\n\n"
    "What is the correct answer to this question: Who?\nChoices:\n(A) Ann\n(B) Bob\n(C) Cy\n(D) Di\n\n"
    'Format your response as follows: "The correct answer is (insert answer here)".<|im_end|>\n<|im_start|>assistant\n'
)
# For each kind: the opening, the haystack, the question with what precedes it, the answer's prefix, and max_tokens.
# They keep just the phrases of RULER's templates that the reader goes by.
VT = "Track the variable assignment hidden in the following text.\n\n"
FIND = "Find all variables with 7 in the text above."
QA = "Answer the question based on them."
RULER = {
    "niah": (
        "I will quiz you about the number afterwards.\n", "Sky. Is it 12? Grass.\n",
        "", "What is the special magic number for red-fox?", " The number is", 128,
    ),
    "vt": (f"{VT}VAR X = 7\nQuestion: {FIND} X\n\n{VT}", "VAR AB = 7\n", "Question: ", FIND, " Answer: they are: ", 30),
    "cwe": (
        "Note the ones that appear most often.\n", "1. ab 2. cd 3. ab\n",
        "Question: ", "What are the 10 most common words here?", " Answer:", 120,
    ),
    "fwe": (
        "Find the most appeared coded words.", " ab ... cd\n",
        "Question: ", "Do not provide any explanation. Which?", " Answer:", 50,
    ),
    "qa": (
        f"{QA}\n\nThe following are given documents.\n\n", "Document 1:\nA.\n\nDocument 2:\nQuestion: B.\n\n",
        f"{QA}\n\nQuestion: ", "Is 1 < 2? Say so", " Answer:", 32,
    ),
}  # fmt: skip
TEMPLATES = ["{}", "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "[INST] {} [/INST]"]


def ruler(kind, template="{}", outputs=("ab", "CD")):
    *parts, prefix, _ = RULER[kind]
    return {"index": 5, "input": template.format("".join(parts)), "outputs": list(outputs), "answer_prefix": prefix}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("roomy"), max_position_embeddings=640)
    return Engine.from_pretrained(folder, **tiny.SETTINGS).input_processor


def text(processor, ids):
    return processor.tokenizer.decode(ids, keep_special=True)


def spanned(processor, prompt):
    offset, length = prompt.question_span
    return text(processor, prompt.question[offset : offset + length])


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", RULER)
def test_a_ruler_prompt_is_the_files_own_with_the_haystack_as_chunks(roomy, kind, template):
    row = ruler(kind, template)
    _, haystack, _, question, _, max_tokens = RULER[kind]
    older = {"input": row["input"] + row["answer_prefix"], "outputs": row["outputs"]}
    for read in (task(rows=[row]), task(rows=[older])):
        prompt = read.prompt(0, roomy)
        assert prompt.ids == roomy.tokenizer.raw(older["input"], opens=True)
        assert (text(roomy, [*chain(*prompt.chunks)]), spanned(roomy, prompt)) == (haystack, question)
        assert len(prompt.chunks) == (2 if kind == "qa" else 1)
        assert (read.sampling.max_tokens, read.sampling.stop, read.lead_metric) == (max_tokens, (), "official")


@pytest.mark.parametrize("kind", RULER)
def test_a_ruler_file_without_newlines_is_read_too(kind):
    row = ruler(kind)
    (example,) = task(rows=[row | {"input": " ".join(row["input"].split())}]).chosen
    assert (example.documents, example.question) == ((" " + " ".join(RULER[kind][1].split()),), RULER[kind][3])


@pytest.mark.parametrize(
    ("row", "answer", "score"),
    [
        (ruler("niah"), "It is abc.", 0.5),
        (ruler("vt"), "cd, AB", 1),
        (ruler("qa"), "It is cd.", 1),
        (ruler("qa"), "a b", 0),
        (V2, "The correct answer is **(B)**.", 1),
        (V2, "The correct answer is B", 1),
        (V2, "The correct answer is A. No: The correct answer is (B)", 1),
        (V2, "The correct answer is (A). The correct answer is (B)", 0),
        (V2, "B", 0),
    ],
)
def test_the_score_is_the_authors(row, answer, score):
    assert official_score(answer, task(rows=[row]).chosen[0]) == score


@pytest.mark.parametrize(
    ("row", "replies"),
    [
        (ruler("niah"), [" ab, CD"]),
        (ruler("vt"), ["ab, CD"]),
        (ruler("qa"), [" ab", " CD"]),
        (V2, ["The correct answer is (B)"]),
    ],
)
def test_the_gold_reply_is_what_the_model_would_write_next(row, replies):
    read = task(rows=[row])
    assert read.gold_replies(read.chosen[0]) == replies


def test_a_longbench_v2_prompt_is_the_authors(roomy):
    read = task(rows=[V2], max_chunk_tokens=15)
    prompt = read.prompt(0, roomy)
    assert text(roomy, prompt.ids) == V2_PROMPT.format("Ann sang. Bob ran.")
    assert [text(roomy, chunk) for chunk in prompt.chunks] == ["Ann sang.", " Bob ran.\n"]
    assert spanned(roomy, prompt) == "Who?\nChoices:\n(A) Ann\n(B) Bob\n(C) Cy\n(D) Di"
    assert (read.sampling.max_tokens, read.sampling.stop, read.lead_metric) == (128, (), "official")


@pytest.mark.parametrize("sentences", [40, 4000])
def test_a_text_that_is_too_long_loses_its_middle(roomy, sentences):
    context = " ".join(f"No {number}." for number in range(sentences))
    prompt = task(rows=[V2 | {"context": context}], max_chunk_tokens=50).prompt(0, roomy)
    room = 640 - 128 - len(re.sub(r"<\|im_\w+\|>", "x", V2_PROMPT.format(""))) + 1  # the text has its last newline
    kept = context[: room // 2] + context[room // 2 - room + 1 :]
    assert text(roomy, prompt.ids) == V2_PROMPT.format(kept) and len(prompt.ids) == 640 - 128
    assert max(map(len, prompt.chunks)) <= 50


def test_a_haystack_of_lines_is_cut_at_sentences_though_its_line_ends_cost_tokens():
    words = SimpleNamespace(plain=lambda text: tuple(re.findall(r"\n| ?[^ \n]+", text)))  # a space is free
    chunks = cut_at_sentences("The grass is green. The sky is so very blue.\n" * 30, 50, words)
    assert max(map(len, chunks)) <= 50 and {"".join(chunk).rstrip()[-1] for chunk in chunks} == {"."}


@given(st.text("ab é😀.\n", min_size=1, max_size=120), st.integers(8, 30))
def test_cutting_keeps_every_token_and_the_limit(roomy, whole, limit):
    chunks = cut_at_sentences(whole, limit, roomy.tokenizer)
    assert text(roomy, [*chain(*chunks)]) == whole and all(0 < len(chunk) <= limit for chunk in chunks)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"rows": [V2 | {"answer": "E"}]}, "answer must be A, B, C or D"),
        ({"rows": [V2 | {"choice_D": None}]}, "choice_D is missing"),
        ({"rows": [V2 | {"context": " "}]}, "its context is empty"),
        ({"rows": [V2], "system": "Be brief."}, "system has no meaning for rows, whose benchmark"),
        ({"rows": [{"input": "Hello", "outputs": ["a"]}]}, "none of RULER's tasks"),
        ({"rows": [{"input": RULER["niah"][0] + "Sky.", "outputs": ["a"]}]}, "lacks that task's question"),
    ],
)
def test_a_bad_row_names_its_cause(table, cause):
    with pytest.raises(JblendError, match=cause):
        task(**table)


def test_a_sweep_scores_ruler_and_says_when_longbench_v2_has_no_room(folder):
    config = sweep(folder, rows=[ruler("niah", outputs=["\ufffd", "absent"])], max_tokens=8, max_chunk_tokens=12)
    config["tasks"].append({"rows": [V2], "name": "v2"})
    needles, v2 = (row["results"] for row in evaluate(config))
    found = [0.5 * ("\ufffd" in result["answer"]) for result in needles]
    assert [result["official"] for result in needles] == found and any(found)
    assert "no room in a context of 320" in v2[0]["error"]
