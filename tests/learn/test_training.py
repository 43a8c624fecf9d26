"""Training an encoder: its loss and gradient against the reference, resuming, and the command."""

import json
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open

from jblend import Encoder, Engine, JblendError, Preamble, Transform, learn, methods, ops
from jblend.evaluation.metrics import kl
from jblend.learn import corpus, student, teacher
from jblend.learn.contexts import ContextMaker
from jblend.methods import KVPacket, SemPIC
from jblend.selectors import FullPrefill
from pallas_kernels.attention import Kernels
from tests import tiny
from tests.cli.test_generate import TINY
from tests.learn.test_calibration import passages
from tests.methods.test_learned import packet, sempic

pytestmark = pytest.mark.xdist_group("training")
TEXTS = passages(10)
ASKED = [{"text": text, "questions": ["Why?"]} for text in TEXTS]
SHORT = {"steps": 4, "answer_tokens": 4, "learning_rate": 0.05}
PROMPTS = [replace(tiny.prompt(50, (23, 100, 9)), question=tiny.prompt(n, question=n).question) for n in (1, 7)]


@dataclass(frozen=True)
class Gains(Encoder):
    """Reads the preamble, and has an array that is not to be trained."""

    gains: np.ndarray
    order: np.ndarray

    def encode(self, model, chunk):
        kv = ops.prefill(model, chunk.ids, past=chunk.past)[1]
        return ops.KV(kv.keys * self.gains[self.order[0]], kv.values * self.gains[self.order[1]])


@dataclass(frozen=True)
class Constant(Encoder):
    """Compiles quickly. A value below 0 gives NaN."""

    value: np.ndarray
    is_used: bool = True

    def encode(self, model, chunk):
        ones = jnp.ones((3, len(chunk.ids), 2, 16))
        return ops.KV(ones * 0, ones * jnp.sqrt(self.value) if self.is_used else ones)


GAINS = Gains(np.array([0.5, 1.5]), np.array([1, 0]))


def summed_kl(reference, example, kv):
    total = 0
    for prompt, answer, _ in example.targets:
        full = reference.full([*prompt.ids, *answer[:-1]])[-len(answer) :]
        total += (np.exp(full) * (full - reference.answer_over(prompt, kv, answer))).sum()
    return total


def engines_kls(engine, encoder, targets):
    return [
        kl(engine.score(prompt, answer, FullPrefill()), engine.score(prompt, answer, encoder))
        for prompt, answer, _ in targets
    ]


@pytest.mark.parametrize("encoder", [packet(), sempic(), GAINS], ids=["kvpacket", "sempic", "preamble"])
def test_the_loss_is_the_engines_kl_along_full_prefills_answer(engine, reference, encoder):
    example = teacher.make_example(engine, encoder, PROMPTS, 4)
    for prompt, answer, _ in example.targets:
        assert reference.full([*prompt.ids, *answer[:-1]])[-4:].argmax(1).tolist() == list(answer)
    short = example.targets[0]
    example.targets[0] = teacher.Target(short.prompt, short.answer[:2], short.logprobs[:2])  # as if it had ended
    pupil = student.Student(engine.info.model, encoder, 4)
    kls = pupil.kls(pupil.initial_parameters(), example)
    assert min(kls) > 0.05 and kls == pytest.approx(engines_kls(engine, encoder, example.targets), abs=1e-3)


def test_a_context_that_is_too_long_loses_its_last_chunk_and_the_end_of_its_answers(engine):
    prompts = [tiny.prompt(51, (100, 100, 58, 30))]  # 5 + 258 + 3 * 16 + 7 is 318 of 320
    example = teacher.make_example(engine, packet(), prompts, 4)
    assert (len(example.chunks), len(example.targets[0].answer)) == (3, 2)
    pupil = student.Student(engine.info.model, packet(), 4)
    want = engines_kls(engine, packet(), example.targets)
    assert pupil.kls(pupil.initial_parameters(), example) == pytest.approx(want, abs=1e-3)


def test_the_gradient_is_the_slope_of_the_references_kl(engine, reference):
    encoder = packet()
    example = teacher.make_example(engine, encoder, PROMPTS, 4)
    pupil = student.Student(engine.info.model, encoder, 4)
    kls, gradient = pupil.loss(pupil.initial_parameters(), example)
    gradient = np.array(gradient)

    def loss(header, trailer):
        wrapped = ([*header, *reference.embed(chunk), *trailer] for chunk in PROMPTS[0].chunks)
        return summed_kl(reference, example, np.concatenate(list(map(reference.encode_embeddings, wrapped)), 2))

    tokens = np.array([encoder.header, encoder.trailer], float)
    assert 4 * sum(kls) == pytest.approx(loss(*tokens), abs=1e-3)
    for step in np.random.default_rng(0).normal(0, 1e-5, (2, *tokens.shape)):
        slope = (loss(*tokens + step) - loss(*tokens - step)) / 2
        assert (gradient * step).sum() == pytest.approx(slope, rel=0.01)


def test_other_lengths_in_the_same_buckets_compile_nothing(engine):
    pupil = student.Student(engine.info.model, packet(), 4)
    parameters = pupil.initial_parameters()
    first, second = (
        teacher.make_example(engine, packet(), prompts, 4)
        for prompts in (PROMPTS, [tiny.prompt(52, (90, 4, 40, 11), prefix=9, question=20)])
    )
    pupil.loss(parameters, first)
    with jax.no_tracing():
        assert pupil.loss(parameters, second).kls[0] > 0


def test_a_gpus_form_in_bfloat16_has_about_the_same_gradient(engine):
    example = teacher.make_example(engine, packet(), [tiny.prompt(53)], 4)
    narrow = jax.tree.map(lambda array: array.astype(jnp.bfloat16), engine.info.model)
    gradients = []
    for model in (engine.info.model, replace(narrow, kernels=Kernels(), unroll=True)):
        pupil = student.Student(model, packet(), 4)
        gradients.append(np.ravel(pupil.loss(pupil.initial_parameters(), example).gradient))
    assert gradients[1].dtype == np.float32 and 0.98 < np.corrcoef(gradients)[0, 1] < 1 - 1e-6


def test_training_lowers_the_held_out_kl_that_the_engine_measures(engine, tmp_path):
    seen = []
    trained = learn.train(engine, GAINS, ASKED, **SHORT, progress=seen.append)
    assert [each.step for each in seen] == [0, 1, 2, 3, 4] and seen[-1].held_out_kl < seen[0].held_out_kl
    assert trained.order.tolist() == [1, 0] and GAINS.gains.tolist() == [0.5, 1.5]

    contexts = islice(ContextMaker(engine, [corpus.Passage(text, 0, ("Why?",)) for text in TEXTS[7:]]).plain(), 2)
    targets = [target for prompts in contexts for target in teacher.make_example(engine, GAINS, prompts, 4).targets]
    measured = [np.mean(engines_kls(engine, encoder, targets)) for encoder in (GAINS, trained)]
    assert [seen[0].held_out_kl, seen[-1].held_out_kl] == pytest.approx(measured, abs=1e-3)

    methods.save(trained, tmp_path / "mine.safetensors")
    other = Engine.from_pretrained(tiny.save(tmp_path / "other", tiny.weights(1)), **tiny.SETTINGS)
    for encoder in (trained, methods.load(tmp_path / "mine.safetensors", like=GAINS)):
        with pytest.raises(JblendError, match="trained for another model's weights"):
            other.generate(tiny.prompt(1), selector=encoder)


class Killed(BaseException):
    pass


def stop_at(step, error):
    def progress(now):
        if now.step == step:
            raise error

    return progress


def test_a_killed_run_resumes_to_the_same_bits_and_refuses_any_change(engine, new_engine, tmp_path):
    output, options = tmp_path / "packet.safetensors", SHORT | {"steps": 5, "batch_size": 2}
    whole = learn.train(engine, packet(), TEXTS, **options)
    options |= {"output": output, "checkpoint_every": 2}
    with pytest.raises(Killed):
        learn.train(engine, packet(), TEXTS, **options, progress=stop_at(3, Killed))

    arguments = {"model": engine, "encoder": packet(), "texts": TEXTS} | options
    for change, message in [
        ({"learning_rate": 0.1}, r"learning_rate \(0\.05, not 0\.1\)"),
        ({"steps": 6}, "steps"),
        ({"texts": [*TEXTS[:-1], TEXTS[-1] + "."]}, "text"),
        ({"encoder": packet(8, 7)}, "untrained encoder"),
        ({"model": new_engine(preamble="none")}, "preamble"),
    ]:
        with pytest.raises(JblendError, match=f"cannot resume: .* differs in its {message}"):
            learn.train(**arguments | change)

    with pytest.raises(KeyboardInterrupt):  # the kill lost step 3, and Ctrl-C does not
        learn.train(**arguments, progress=stop_at(3, KeyboardInterrupt))
    seen = []
    resumed = learn.train(**arguments | {"model": new_engine()}, progress=seen.append)
    assert [each.step for each in seen] == [0, 4, 5] and list(tmp_path.iterdir()) == [output]
    assert resumed._fingerprint == whole._fingerprint == methods.load(output)._fingerprint
    assert abs(whole.header - packet().header).max() > 0.05


def test_the_command_trains_on_a_tasks_questions_and_never_overwrites(jblend, folder, engine, tmp_path):
    rows = [{"input": f"Is {text[:5]} here?", "context": [text]} for text in TEXTS]
    (task := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = tmp_path / "sempic.safetensors"
    flags = "--steps=2", "--answer-tokens=4", "--learning-rate=0.01", "--option=seed=5", "--seed=3", "-o", output
    status, out, progress = jblend("train", "sempic", folder, task, *flags, *TINY)
    with safe_open(output, "numpy") as file:
        notes = json.loads(file.metadata()["notes"])
    assert status == 0 and "step 2 of 2" in progress and notes["learning_rate"] == 0.01
    assert f"after training   {notes['held_out']['after']:.4f}" in out

    start = SemPIC.untrained(engine.info.model, seed=5)
    same = learn.train(engine, start, [task], steps=2, answer_tokens=4, learning_rate=0.01, seed=3)
    assert methods.load(output)._fingerprint == same._fingerprint and same.lora_b["o_proj"].any()
    assert "exists" in jblend("train", "sempic", folder, task, *flags, *TINY)[0]


def test_texts_in_memory_are_split_at_blank_lines_and_keep_their_questions():
    found = corpus.passages_of(["\r\n\r\n".join(["Short.", *TEXTS[:8]]), {"text": TEXTS[8], "questions": ["Why?"]}])
    assert found == [*(corpus.Passage(text, 0) for text in TEXTS[:8]), corpus.Passage(TEXTS[8], 0, ("Why?",))]


USERS_FILE = """
import numpy as np
from tests.learn.test_training import Constant
instance = Constant(np.array(4.0))
function = lambda model, value: Constant(np.array(value * model.config.layers))
"""


@pytest.mark.parametrize(("name", "flags", "start"), [("instance", [], 4), ("function", ["--option=value=3.0"], 9)])
def test_the_command_trains_a_users_encoder(jblend, folder, tmp_path, monkeypatch, name, flags, start):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(USERS_FILE)
    Path("text.md").write_text("\n\n".join(TEXTS))
    flags = [*flags, "--steps=1", "--answer-tokens=4", "--learning-rate=0.25", *TINY]
    assert jblend("train", f"mine.py:{name}", folder, "text.md", *flags)[0] == 0
    trained = methods.load(f"{folder.name}-{name}.safetensors", like=Constant(np.zeros(())))
    assert abs(trained.value - start) == pytest.approx(0.25, abs=1e-3)  # Adam's first step is the learning rate


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sempik"], "unknown method 'sempik'; did you mean sempic?"),
        (["sempic", "--option=rnak=2"], "did you mean rank?"),
        (["kvpacket", "--steps=0"], "steps must be a whole number of at least 1"),
        (["kvpacket", "-o", "absent/a.safetensors"], "absent is not a folder that can be written to"),
        (["kvpacket", "-o", "a.json"], "must be a .safetensors file"),
        (["kvpacket"], "cannot read text.md"),
        (["mine.py:np"], "defines no Encoder"),
        (["mine.py:Constant"], "making the encoder Constant failed"),
        (["mine.py:instance", "--option=a=1"], "takes no --option"),
    ],
)
def test_the_command_refuses_bad_input_before_it_loads_the_model(jblend, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(USERS_FILE)
    assert message in jblend("train", arguments[0], "./no-model", "text.md", *arguments[1:])[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoder": KVPacket}, "KVPacket is a class"),
        ({"encoder": lambda model: None}, "must be an Encoder"),
        ({"encoder": Preamble("none")}, "does not define encode"),
        ({"encoder": Constant(np.array(1))}, "no field of it holds floating-point arrays"),
        ({"encoder": type("Both", (Constant, Transform), {})(np.array(1.0))}, "is also a Transform"),
        ({"encoder": Constant(np.array(1.0), is_used=False)}, "the gradient is zero"),
        ({"encoder": Constant(np.array(-1.0))}, "NaN before any training"),
        ({"encoder": Constant(np.array(0.0))}, "the gradient at step 1 is"),
        ({"encoder": Constant(np.array(25.0)), "learning_rate": 100}, "the loss at step 2 is nan"),
        ({"texts": "notes.txt"}, "texts must be a list"),
        ({"texts": ["notes.txt"]}, "needs 8 different passages.* found 0"),
        ({"texts": [*TEXTS, {"text": "a", "question": "b"}]}, "text 10: unknown field 'question'"),
        ({"learning_rate": 0}, "learning_rate must be above 0"),
        ({"model": None}, "an Engine, a hub name or a folder"),
    ],
)
def test_what_cannot_be_trained_is_refused_and_writes_no_result(engine, tmp_path, change, message):
    arguments = {"model": engine, "encoder": packet(), "texts": ASKED, "output": tmp_path / "a.safetensors"}
    with pytest.raises(JblendError, match=message):
        learn.train(**arguments | SHORT | change)
    assert not arguments["output"].exists()


def test_the_docs_example_trains_soft_tokens_in_twenty_lines(folder, engine, tmp_path, monkeypatch):
    from tests.test_docs import ROOT, run_examples

    example = (ROOT / "docs/training.md").read_text().split("```python\n")[1].split("```")[0]
    assert len(example.splitlines()) <= 20
    monkeypatch.chdir(tmp_path)
    Path("more.md").write_text("\n\n".join(TEXTS))
    seen = []
    changes = ("steps=200", "steps=4, answer_tokens=4"), (f'Engine.from_pretrained("{folder}")', "engine")
    names = run_examples("docs/training.md", folder, *changes, engine=engine, print=seen.append)
    assert seen[-1].held_out_kl < seen[0].held_out_kl and names["done"].usage.encoded > 0
    assert names["again"]._fingerprint == names["trained"]._fingerprint
