"""Train an encoder's arrays so that answers over its chunks follow full prefill's."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, asdict, astuple, fields
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jblend import errors, methods
from jblend.config.model import ModelConfig
from jblend.config.training import CHECKPOINT_EVERY, TrainingSettings
from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.evaluation.metrics import kl
from jblend.hooks import Encoder, Preamble, Transform
from jblend.host.hashing import tagged_hash
from jblend.learn import corpus
from jblend.learn.checkpoints import Checkpoint, TrainingState, require_new_output
from jblend.learn.contexts import Context, ContextMaker
from jblend.learn.rows import add
from jblend.learn.student import Parameters, Student
from jblend.learn.teacher import Example, make_example
from jblend.methods.files import checked_path
from jblend.methods.parameters import tied_to_weights

log = logging.getLogger(__name__)

MAX_HELD_OUT_CONTEXTS = 8
EncoderOrMaker = Encoder | Callable[[Any], Encoder]


class Progress(NamedTuple):
    """What `train` reports before the first step, and after each. A KL is KL(full prefill || blend), in nats a token.

    Attributes:
        step: How many steps are done.
        steps: How many there will be.
        training_kl: On this step's questions, before its update. None at step 0.
        held_out_kl: On the held-out questions, at step 0 and at the last step. Otherwise None.
    """

    step: int
    steps: int
    training_kl: float | None
    held_out_kl: float | None


class HeldOut(NamedTuple):
    """Mean KLs on passages that training never saw. A trained file has these fields in its notes."""

    questions: int
    plain_reuse: float  # with no encoder, and nothing recomputed
    before: float
    after: float


class Trained(NamedTuple):
    """The result of a run."""

    encoder: Encoder
    held_out: HeldOut


def train(
    model: Engine | str | os.PathLike[str],
    encoder: EncoderOrMaker,
    texts: Iterable[str | Mapping[str, Any]] | Iterable[os.PathLike[str]],
    *,
    steps: int = TrainingSettings.steps,
    batch_size: int = TrainingSettings.batch_size,
    learning_rate: float = TrainingSettings.learning_rate,
    answer_tokens: int = TrainingSettings.answer_tokens,
    seed: int = TrainingSettings.seed,
    output: str | os.PathLike[str] | None = None,
    checkpoint_every: int = CHECKPOINT_EVERY,
    progress: Callable[[Progress], None] | None = None,
) -> Encoder:
    """Fit an encoder's floating-point arrays to full prefill, from unlabelled text.

    The loss is KL(full prefill || blend) along full prefill's greedy answers, with nothing recomputed.
    The last quarter of each file, or of the strings, is held out.

    Args:
        model: An idle `Engine`, or the hub name or the folder to make one from.
        encoder: Where training starts. Or a function that makes that from the model as `ops.load` returns it,
            such as `methods.KVPacket.untrained`.
        texts: Strings, which are split at blank lines, and dicts of `text` and its `questions`.
            Or the `Path` objects of text files and task files. The model writes any questions that are missing.
        steps: How many updates Adam makes.
        batch_size: The contexts in one step. Each has four questions.
        learning_rate: That of the first step. It falls linearly to 0.
        answer_tokens: The most tokens of an answer.
        seed: Of the training contexts.
        output: A new .safetensors file for the result. With it the run keeps a checkpoint, and the same call resumes.
        checkpoint_every: The steps between checkpoints. Ctrl-C writes one too.
        progress: It is called with a `Progress` before the first step, and after each.

    Returns:
        A trained copy of the encoder, with those arrays in float32. An engine with other weights refuses it.

    Example:
        sempic = learn.train(engine, methods.SemPIC.untrained, [Path("notes.txt")], output="sempic.safetensors")
        engine.generate(prompt, selector=sempic)
    """
    settings = TrainingSettings(steps, batch_size, learning_rate, answer_tokens, seed)
    errors.require_int("checkpoint_every", checkpoint_every, 1)
    if progress is not None and not callable(progress):
        raise errors.invalid_value("progress", "a function", progress)
    if not isinstance(model, Engine | str | os.PathLike):
        raise errors.invalid_value("the model", "an Engine, a hub name or a folder", type(model))
    path = None if output is None else checked_path("the output", output)
    if path:
        require_new_output(path)
    given = errors.require_list("texts", texts, "strings, or of Paths")
    if given and all(isinstance(each, os.PathLike) for each in given):
        passages = corpus.read_passages([checked_path("a text", each) for each in given], part=(0, 1))
    else:
        passages = corpus.passages_of(given)
    engine = model if isinstance(model, Engine) else Engine.from_pretrained(model)
    return Trainer(engine, encoder, passages, settings).run(path, checkpoint_every, progress).encoder


class Trainer:
    """One training run."""

    def __init__(
        self, engine: Engine, encoder: EncoderOrMaker, passages: list[corpus.Passage], settings: TrainingSettings
    ) -> None:
        if engine.input_processor.tokenizer is None:
            raise JblendError("training reads text, and this model has no tokenizer.json")
        if engine.info.model.parallel.mesh is not None:
            raise JblendError("training runs on one device; load the model without tensor_parallel")
        self._engine = engine
        self._encoder = _starting_encoder(encoder, engine)
        self._settings = settings
        self._training_passages, self._held_out_passages = corpus.split_held_out(passages)
        self._student = Student(engine.info.model, self._encoder, settings.answer_tokens)
        self._optimizer = optax.adam(optax.linear_schedule(settings.learning_rate, 0, settings.steps))
        self._update = jax.jit(self._updated)

    def run(self, output: Path | None, checkpoint_every: int, progress: Callable[[Progress], None] | None) -> Trained:
        """Train from the start, or from the checkpoint beside `output`, and write the result there."""
        steps = self._settings.steps
        report = progress or (lambda _: None)
        parameters = self._student.initial_parameters()
        state = TrainingState(0, parameters, self._optimizer.init(parameters), written_questions={}, held_out={})
        checkpoint = Checkpoint(output, self._identity()) if output else None
        if checkpoint:
            state = checkpoint.load(state)
        if state.step:
            log.warning("resuming after step %d of %d", state.step, steps)
        else:
            state = state._replace(held_out=self._measure_before(state))
        report(Progress(0, steps, None, state.held_out["before"]))

        maker = ContextMaker(self._engine, self._training_passages, self._settings.seed, state.written_questions)
        contexts = islice(maker.plain(), state.step * self._settings.batch_size, None)
        try:
            while True:
                new_state, training_kl = self._step(state, contexts)
                log.info("step %d of %d: KL %.4f", new_state.step, steps, training_kl)
                if new_state.step == steps:
                    break  # this one is kept only as the result, so a resumed run always has a step to report
                state = new_state
                if checkpoint and (state.step == 1 or state.step % checkpoint_every == 0):
                    checkpoint.save(state)
                report(Progress(state.step, steps, training_kl, None))
            trained = self._finish(new_state)
        except KeyboardInterrupt:
            if checkpoint and state.step:
                checkpoint.save(state)
                log.warning("stopped after step %d of %d; run it again to resume", state.step, steps)
            raise

        if output and checkpoint:
            methods.save(trained.encoder, output, notes={**self._identity(), "held_out": trained.held_out._asdict()})
            checkpoint.remove()
        report(Progress(steps, steps, training_kl, trained.held_out.after))
        return trained

    def _step(self, state: TrainingState, contexts: Iterator[Context]) -> tuple[TrainingState, float]:
        """Take one step. Returns the new state, and the mean KL of the step's questions."""
        kls = []
        gradient: Any = None
        for example in self._examples(contexts, self._settings.batch_size):
            with errors.running_users_code(f"the gradient of the encoder {type(self._encoder).__name__}"):
                loss = self._student.loss(state.parameters, example)
                gradient = loss.gradient if gradient is None else add(gradient, loss.gradient)
                jax.block_until_ready(gradient)  # so that a lack of memory is reported from here
            kls += loss.kls
        step = state.step + 1
        parameters, optimizer_state, gradient_norm = self._update(state.parameters, state.optimizer_state, gradient)
        _require_finite(fmean(kls), f"the loss at step {step}")
        _require_finite(float(gradient_norm), f"the gradient at step {step}")
        if step == 1 and gradient_norm == 0:
            raise JblendError("the gradient is zero: the KV that `encode` returns must depend on the encoder's arrays")
        return state._replace(step=step, parameters=parameters, optimizer_state=optimizer_state), fmean(kls)

    def _updated(self, parameters: Parameters, optimizer_state: Any, gradient: Parameters) -> tuple[Any, Any, Any]:
        """Return the new parameters, the optimizer's new state, and the gradient's norm."""
        updates, optimizer_state = self._optimizer.update(gradient, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state, optax.tree.norm(gradient)

    def _measure_before(self, state: TrainingState) -> dict[str, float]:
        """Measure the untrained encoder, and plain reuse beside it."""
        kls = []
        plain_kls = []
        plain_reuse = Preamble(self._engine.input_processor.preamble)  # which leaves out any encoding adapter
        for example in self._held_out_examples(state):
            kls += self._held_out_kls(state, example)
            prompts = [target.prompt for target in example.targets]
            plain = self._engine.score(prompts, [target.answer for target in example.targets], plain_reuse)
            plain_kls += [kl(target.logprobs, each) for target, each in zip(example.targets, plain, strict=True)]
        if not math.isfinite(fmean(kls)):
            raise JblendError(f"the encoder {type(self._encoder).__name__} gives a loss of NaN before any training")
        log.info("held-out KL before training: %.4f", fmean(kls))
        return {"plain_reuse": fmean(plain_kls), "before": fmean(kls)}

    def _finish(self, state: TrainingState) -> Trained:
        kls = [each for example in self._held_out_examples(state) for each in self._held_out_kls(state, example)]
        held_out = HeldOut(questions=len(kls), after=fmean(kls), **state.held_out)
        _require_finite(held_out.after, "the held-out loss after the last step")
        log.info("held-out KL after training: %.4f", held_out.after)
        if held_out.after >= held_out.before:
            log.warning(
                "the held-out KL did not fall (%.4f, then %.4f); try more text or another learning rate",
                held_out.before,
                held_out.after,
            )
        encoder = self._student.encoder_with(state.parameters)
        return Trained(tied_to_weights(encoder, self._engine.info.weights_hash), held_out)

    def _held_out_kls(self, state: TrainingState, example: Example) -> list[float]:
        with errors.running_users_code(f"the encoder {type(self._encoder).__name__}"):
            return self._student.kls(state.parameters, example)

    def _held_out_examples(self, state: TrainingState) -> Iterator[Example]:
        """Yield the same examples at every call, whatever the seed. They are made anew, as their logits are large."""
        count = min(math.ceil(len(self._held_out_passages) / 2), MAX_HELD_OUT_CONTEXTS)
        contexts = ContextMaker(self._engine, self._held_out_passages, 0, state.written_questions).plain()
        for number, example in enumerate(self._examples(contexts, count), 1):
            log.info("measuring on held-out passages: %d of %d", number, count)
            yield example

    def _examples(self, contexts: Iterator[Context], count: int) -> Iterator[Example]:
        for prompts in islice(contexts, count):
            yield make_example(self._engine, self._encoder, prompts, self._settings.answer_tokens)

    def _identity(self) -> dict[str, Any]:
        """Return all that the result depends on. The encoder is last, since it may follow from the seed or model."""
        processor = self._engine.input_processor
        passages = [astuple(passage) for passage in self._training_passages + self._held_out_passages]
        return asdict(self._settings) | {
            "text": _hash(passages),
            "model's weights": _hash(self._engine.info.weights_hash.hex()),
            "dtype": np.dtype(self._engine.info.model.dtype).name,
            "max_model_len": processor.limits.context,
            "model's config": _hash(_keyed_fields(processor.config)),
            "preamble": _hash(processor.preamble),
            "untrained encoder": self._encoder._fingerprint.hex(),
        }


def _keyed_fields(config: ModelConfig) -> dict[str, Any]:
    """Return the config without the options that it does not use, so that a new option ends no run's resuming."""
    keyed = {each.name for each in fields(config) if each.default is MISSING} | config.added_options.keys()
    return {name: value for name, value in asdict(config).items() if name in keyed}


def _starting_encoder(given: Any, engine: Engine) -> Encoder:
    """Return the encoder that training starts from, if it can be trained."""
    if isinstance(given, type):
        raise JblendError(
            f"{given.__name__} is a class; give an instance, or a function of the model such as KVPacket.untrained"
        )
    encoder = given
    if callable(given) and not isinstance(given, Encoder):
        with errors.running_users_code("making the encoder"):
            encoder = given(engine.info.model)
    if not isinstance(encoder, Encoder):
        raise errors.invalid_value("the encoder", "an Encoder, or a function of the model that returns one", encoder)
    name = type(encoder).__name__
    if not encoder._has_own_encode:
        raise JblendError(f"the encoder {name} has nothing to train: it does not define encode(model, chunk)")
    if isinstance(encoder, Transform):
        raise JblendError(f"{name} is also a Transform, which training would leave out; make the encoder its own class")
    return encoder


def _require_finite(value: float, name: str) -> None:
    if not math.isfinite(value):
        raise JblendError(f"{name} is {value}, so training stops; try a lower learning rate, or the dtype float32")


def _hash(value: Any) -> str:
    return tagged_hash(value=json.dumps(value).encode()).hex()
