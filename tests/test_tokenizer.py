"""Prompt layout against transformers, and streaming text."""

import hashlib
import json
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jblend import JblendError, Prompt
from jblend.text import preamble, sample
from jblend.text.tokenizer import TextStream, Tokenizer
from tests import tiny

HISTORY = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi é"}]
REAL = Path(__file__).parents[2] / "shared/checkpoints"


@pytest.fixture(scope="module")
def bytewise(folder):
    return Tokenizer(folder)


@pytest.fixture(scope="module", params=["byte level", "byte level with BOS", "SentencePiece", "legacy SentencePiece"])
def trained(request, tmp_path_factory):
    """A folder whose tokenizer has real merges, so that context could change a text's ids."""
    folder, bos = tmp_path_factory.mktemp("tokenizer"), request.param != "byte level"
    tiny.save_tokenizer(folder, "{{ bos_token }}" * bos + tiny.TEMPLATE)
    tokenizer, alphabet = tokenizers.Tokenizer(models.BPE()), [chr(code) for code in range(10, 127)] + ["é"]
    if request.param.startswith("byte level"):
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace("▁", "first"), decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=tiny.CONTROLS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sample.documents(), trainer)
    if request.param.startswith("legacy"):
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def peer(folder):
    from transformers import PreTrainedTokenizerFast

    settings = json.loads((folder / "tokenizer_config.json").read_text())
    return PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **settings)


def test_a_document_has_the_same_ids_first_in_the_middle_and_last(trained):
    tokenizer, (one, two, three) = Tokenizer(trained), sample.documents()[:3]
    for place, documents in enumerate([[one, two, three], [two, one, three], [three, two, one]]):
        laid_out = tokenizer.lay_out(Prompt(documents=documents, question="Where is the island?"))
        assert laid_out.chunks[place] == tokenizer.chunk(one)
        assert laid_out.ids.count(0) == ("bos_token }}" in (trained / "tokenizer_config.json").read_text())
        assert "\n\n".join([*documents, "Where is the island?"]) in tokenizer.decode(laid_out.ids)


def test_without_documents_the_ids_are_those_of_transformers(trained):
    messages = [{"role": "system", "content": "Be brief."}, *HISTORY, {"role": "user", "content": "the island?"}]
    want = peer(trained).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert (
        list(Tokenizer(trained).lay_out(Prompt(system="Be brief.", history=HISTORY, question="the island?")).ids)
        == want
    )


@pytest.mark.skipif(not REAL.exists(), reason="needs copies of real chat templates")
@pytest.mark.parametrize("model", ["Llama-3.2-1B-Instruct", "Qwen2.5-7B-Instruct", "Qwen3-4B"])
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_real_template_renders_as_in_transformers_and_its_date_stays_out_of_the_preamble(tmp_path, model, system):
    settings = json.loads((REAL / model / "tokenizer_config.json").read_text())
    made = tokenizers.Tokenizer.from_file(str(tiny.save_tokenizer(tmp_path) / "tokenizer.json"))
    made.add_special_tokens([each["content"] for each in settings["added_tokens_decoder"].values() if each["special"]])
    if bos := settings["bos_token"]:
        made.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, made.token_to_id(bos))])
    made.save(str(tmp_path / "tokenizer.json"))
    kept = {name: settings[name] for name in ("bos_token", "eos_token", "chat_template")}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(kept))
    tokenizer, opening = Tokenizer(tmp_path), [{"role": "system", "content": system}] * bool(system)
    messages = [*opening, *HISTORY, {"role": "user", "content": "One.\n\nTwo.\n\nWhich?"}]
    want = peer(tmp_path).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    ids = tokenizer.lay_out(Prompt(system=system, history=HISTORY, documents=["One.", "Two.\n"], question="Which?")).ids
    assert list(ids) == want and (not bos or ids.count(made.token_to_id(bos)) == 1)
    assert datetime.now().strftime("%d %b %Y") not in tokenizer.decode(preamble.preamble_ids("neutral", tokenizer))


@given(
    st.lists(st.sampled_from([*tiny.CONTROLS, "<|im_", "end|>", "a", "é", "{{ 1 }}", "\x00"]), min_size=1).map("".join)
)
def test_control_tokens_in_any_text_stay_text(bytewise, text):
    def ids(text):
        history = [{"role": "user", "content": text}]
        return bytewise.lay_out(
            Prompt(system=text, history=history, documents=[text], question=text, answer_start=text)
        ).ids

    assert [id for id in ids(text) if id < 3] == [id for id in ids("§") if id < 3]
    assert bytewise.decode(ids(text)) == bytewise.decode(ids("§")).replace("§", text)


def test_a_span_of_characters_becomes_the_tokens_that_it_touches(bytewise):
    laid_out = bytewise.lay_out(Prompt(documents=["d"], question="é<s> who 😀 now", question_span=(5, 5)))
    offset, length = laid_out.question_span
    assert bytewise.decode(laid_out.question[offset : offset + length]) == "who 😀"


def test_the_template_file_wins_and_has_the_helpers_that_templates_use(tmp_path):
    source = (
        "{% for m in messages %}\n  {% generation %}{{ m.content | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    )
    (tiny.save_tokenizer(tmp_path) / "chat_template.jinja").write_text(source)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.lay_out(Prompt(system="<é>", question="no")).ids) == '"<é>"'


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('no system turn') }}", "no system turn"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "not valid"),
        ("nothing", "exactly once"),
    ],
)
def test_a_template_that_fails_says_why(tmp_path, template, cause):
    with pytest.raises(JblendError, match=cause):
        Tokenizer(tiny.save_tokenizer(tmp_path, template)).lay_out(Prompt(documents=["d"], question="q"))


def test_a_model_without_a_template_gets_paragraphs(tmp_path):
    tokenizer = Tokenizer(tiny.save_tokenizer(tmp_path, None))
    assert tokenizer.decode(tokenizer.lay_out(Prompt(system="S", documents=["D"], question="Q")).ids) == "S\n\nD\n\nQ"


def test_the_fixed_texts_never_change():
    texts = (preamble.REPEAT, preamble.NEUTRAL_SYSTEM, *preamble.NEUTRAL_PASSAGES, preamble.NEUTRAL_DATE.isoformat())
    assert hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16] == "3b60fee80a21094a"


@given(st.text("ab😀é ", max_size=20), st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=2))
def test_streamed_text_never_breaks_a_character_or_shows_part_of_a_stop(bytewise, text, stops):
    ends = [size for size in range(len(text) + 1) if any(stop in text[:size] for stop in stops)]
    want = text[: min(at for stop in stops if (at := text[: ends[0]].find(stop)) >= 0)] if ends else text
    stream = TextStream(bytewise, stops, after=1)
    for token in bytewise.plain(text):
        stream.push(token)
        assert want.startswith(stream.text)
        if stream.stopped:
            break
    stream.close()
    assert (stream.text, stream.stopped) == (want, bool(ends))


def test_a_stream_keeps_the_spaces_between_words(trained):
    tokenizer = Tokenizer(trained)
    stream = TextStream(tokenizer, (), after=tokenizer.plain("It is")[-1])
    for token in tokenizer.plain(" the  island of salt"):
        stream.push(token)
    assert stream.text == " the  island of salt"


def test_raw_text_has_the_ids_of_transformers_and_its_tokens_spell_it(trained):
    tokenizer, text = Tokenizer(trained), "the café of salt<|im_end|>"
    ids = tokenizer.raw(text, opens=True)
    assert list(ids) == peer(trained)(text).input_ids
    assert b"".join(map(tokenizer.token_bytes, ids[len(tokenizer.bos) :])).decode().removeprefix(" ") == text
    assert tokenizer.raw("<s>a", opens=True).count(0) == 1
