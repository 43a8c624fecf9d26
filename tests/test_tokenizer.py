"""Prompt layout against transformers, and streaming text."""

import hashlib
import json
import unicodedata
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jblend import JblendError, Prompt
from jblend.text import preamble, sample
from jblend.text.stream import TextStream
from jblend.text.tokenizer import Tokenizer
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
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_llama2_tokenizer(folder, template, legacy, normalized=False):
    """As Llama 2's files are laid out: a normalizer that adds the space, and bytes as the fallback."""
    merges = [("▁", "t"), ("▁t", "o"), ("o", "n")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    vocabulary = {name: id for id, name in enumerate([*names, *map("".join, merges)])}
    made = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.add_special_tokens([tokenizers.AddedToken(name, normalized=normalized, special=True) for name in names[:3]])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    made.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def llama2(tmp_path_factory):
    return Tokenizer(save_llama2_tokenizer(tmp_path_factory.mktemp("llama2"), None, legacy=True))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("question", ["to on?", " to", "\n\nto", ""])
def test_outside_the_documents_the_ids_are_those_of_transformers(tmp_path, legacy, normalized, question):
    template = "{{ bos_token }}{% for m in messages %}to:\n{{ m.content + eos_token }}to on{% endfor %}</s>to"
    tokenizer = Tokenizer(save_llama2_tokenizer(tmp_path, template, legacy, normalized))
    for documents in ([], ["on to.", "no."]):
        content = "".join(document + "\n\n" for document in documents) + question
        want = peer(tmp_path).apply_chat_template([*HISTORY, {"role": "user", "content": content}], return_dict=False)
        assert list(tokenizer.lay_out(Prompt(history=HISTORY, documents=documents, question=question)).ids) == want


def test_a_token_that_only_the_config_lists_is_a_marker(tmp_path):
    tiny.save_tokenizer(tmp_path, "{{ messages[0].content }}<|close|>")
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder={"259": {"content": "<|close|>", "special": True}})
    ids = Tokenizer(tmp_path).lay_out(Prompt(question="a<|close|>")).ids
    assert (ids[-1], len(ids)) == (259, len("a<|close|>") + 1)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tiny.save_tokenizer(tmp_path) / name).write_text('{"a": ')
    with pytest.raises(JblendError, match=f"{name} is not valid JSON"):
        Tokenizer(tmp_path)


class TestMarkersThatAreNotSpecial:
    """As DeepSeek-R1's turns are, and Qwen3's thoughts. The template also builds one from parts."""

    TEMPLATE = (
        "{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.content.split('</think>')[-1] }}{% endfor %}"
        "|>{% if think %}<think>{% endif %}<|assistant|>"
    )
    MARKERS = ("<|user|>", "<|assistant|>", "<think>", "</think>")  # ids 259 to 262

    @pytest.fixture
    def tokenizer(self, tmp_path):
        made = tokenizers.Tokenizer.from_file(str(tiny.save_tokenizer(tmp_path, self.TEMPLATE) / "tokenizer.json"))
        made.normalizer = normalizers.NFKC()
        made.add_tokens([*self.MARKERS, "<b>"])
        made.save(str(tmp_path / "tokenizer.json"))
        return Tokenizer(tmp_path)

    @pytest.mark.parametrize("text", [*MARKERS, "a<|assistant", "＜think＞", "<th<think>ink>"])
    def test_none_comes_from_a_document_or_from_what_the_user_says(self, tokenizer, text):
        prompt = Prompt(history=[{"role": "user", "content": text}], documents=[text], question=text)
        ids = tokenizer.lay_out(prompt).ids
        assert [id for id in ids if id >= 259] == [259, 259, 260]
        text = unicodedata.normalize("NFKC", text)
        assert tokenizer.decode(ids) == f"<|user|>{text}<|user|>{text}\n\n{text}|><|assistant|>"

    def test_the_assistant_may_think_and_may_not_open_a_turn(self, tokenizer):
        history = [{"role": "assistant", "content": "<think>Hm.</think>Yes<|user|>"}]
        ids = tokenizer.lay_out(Prompt(history=history, question="q", answer_start="<think></think>")).ids
        assert [id for id in ids if id >= 259] == [260, 259, 260, 261, 262]
        assert "Hm." not in tokenizer.decode(ids)

    def test_an_added_token_that_is_no_structure_keeps_its_id(self, tokenizer):
        assert tokenizer.plain("<b>") == (263,)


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
    neutral = tokenizer.decode(preamble.preamble_ids("neutral", tokenizer))
    assert datetime.now().strftime("%d %b %Y") not in neutral and ("01 Jan 2025" in neutral) == ("Llama" in model)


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
    """The digest's instruction is in no key of KV, so it alone has been corrected since the hash was taken."""
    assert preamble.REPEAT == "Repeat the previous context exactly."
    released_instruction = "Repeat the text above exactly, word for word.\n\n"
    texts = (
        released_instruction,
        preamble.NEUTRAL_SYSTEM,
        *preamble.NEUTRAL_PASSAGES,
        preamble.NEUTRAL_DATE.isoformat(),
    )
    assert hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16] == "3b60fee80a21094a"


@given(st.text("ab😀é ", max_size=20), st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=2))
def test_streamed_text_never_breaks_a_character_or_shows_part_of_a_stop(bytewise, text, stops):
    ends = [size for size in range(len(text) + 1) if any(stop in text[:size] for stop in stops)]
    want = text[: min(at for stop in stops if (at := text[: ends[0]].find(stop)) >= 0)] if ends else text
    stream = TextStream(bytewise, stops, prompt=[1])
    for token in bytewise.plain(text):
        stream.push(token)
        assert want.startswith(stream.text)
        if stream.stopped:
            break
    stream.close()
    assert (stream.text, stream.stopped) == (want, bool(ends))


def test_a_stream_keeps_the_spaces_between_words(trained):
    tokenizer = Tokenizer(trained)
    stream = TextStream(tokenizer, (), prompt=tokenizer.plain("It is"))
    for token in tokenizer.plain(" the  island of salt"):
        stream.push(token)
    assert stream.text == " the  island of salt"


def test_raw_text_has_the_ids_of_transformers_and_its_tokens_spell_it(trained):
    tokenizer, text = Tokenizer(trained), "the café of salt<|im_end|>"
    ids = tokenizer.raw(text, opens=True)
    assert list(ids) == peer(trained)(text).input_ids
    assert b"".join(map(tokenizer.token_bytes, ids[len(tokenizer.bos) :])).decode().removeprefix(" ") == text
    assert tokenizer.raw("<s>a", opens=True).count(0) == 1


def streamed(tokenizer, prompt, answer, stops=()):
    """The text after each token, with the last after closing, and how many tokens it took to stop."""
    stream, texts = TextStream(tokenizer, stops, prompt), []
    for token in answer:
        stream.push(token)
        texts.append(stream.text)
        if stream.stopped:
            break
    stream.close()
    assert all(stream.text.startswith(text) for text in texts)
    return stream.text, len(texts) if stream.stopped else None


PIECES = st.sampled_from([[2], [259], [355], [356], [3 + 10], [3 + 0xC3, 3 + 0xA9], [300]])  # </s>, ▁, ▁to, on, \n, é


@given(
    st.lists(PIECES, min_size=1, max_size=8), st.lists(PIECES | st.sampled_from([[3 + 0xC3], [3 + 0xA9]]), max_size=8)
)
def test_sentencepiece_streams_what_decoding_the_whole_adds_to_the_prompt(llama2, prompt, answer):
    prompt, answer = sum(prompt, []), sum(answer, [])  # noqa: RUF017
    assert streamed(llama2, prompt, answer)[0] == llama2.decode(prompt + answer)[len(llama2.decode(prompt)) :]


def test_a_stop_sees_the_space_behind_a_prompt_that_ends_in_a_marker(llama2):
    prompt = llama2.raw("on</s>", opens=True)
    assert streamed(llama2, prompt, llama2.plain(" to on"), [" to"]) == ("", 1)


def test_a_character_that_the_answer_finishes_is_the_answers(bytewise):
    ids = bytewise.plain("a😀b")
    assert streamed(bytewise, ids[:3], ids[3:])[0] == "😀b"


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [("<s>", "ok", 3), ("k<s>", "o", 3), ("<s>no", "ok", 5), ("s>n", "ok", 4), ("kn", "o", 4), ("<s>x", "okno", None)],
)
def test_a_stop_may_spell_a_special_token_or_span_one(bytewise, stop, text, tokens):
    assert streamed(bytewise, [1], bytewise.raw("ok<s>no", opens=True), [stop]) == (text, tokens)


def test_a_stop_does_not_skip_the_broken_character_before_a_special_token(bytewise):
    answer = [*bytewise.plain("aé")[:2], 0]
    assert streamed(bytewise, [1], answer, ["a<s>"]) == ("a\ufffd", None)


@pytest.mark.parametrize("marker", ["</think>", "<|tool|>", "###", "ENDTURN"])
def test_a_marker_need_not_be_spelled_in_the_template_or_look_like_a_tag(tmp_path, marker):
    template = "{% for m in messages %}###{{ '<|' + m.role + '|>' + m.content }}ENDTURN{% endfor %}<think>"
    made = tokenizers.Tokenizer.from_file(str(tiny.save_tokenizer(tmp_path, template) / "tokenizer.json"))
    made.add_tokens([marker])
    made.save(str(tmp_path / "tokenizer.json"))
    assert len(Tokenizer(tmp_path).plain(marker)) == len(marker)
