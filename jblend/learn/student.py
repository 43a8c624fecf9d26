"""The KL from full prefill to an encoder's chunks with nothing recomputed, and its gradient.

The gradient is taken in two stages: from the answers to the prompt's KV, and from each chunk's KV to the encoder.
So only one chunk's activations exist at a time, and the executables go by buckets and not by a prompt's layout.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jblend import ops
from jblend.errors import JblendError
from jblend.hooks import Encoder
from jblend.learn.rows import add, context_buckets, read_rows, row_buckets, write_rows
from jblend.learn.teacher import Example, Target
from jblend.messages.request import Chunk
from jblend.model.batch import padded
from jblend.model.traced_hook import TracedHook
from jblend.model.weights import Model
from jblend.ops.chunks import KV, run_encoder
from jblend.text.prompt import TokenIds

# The encoder's floating arrays in float32, in the order of its pytree's leaves. None stands for any other array.
Parameters = list[Array | None]


class Loss(NamedTuple):
    """An example's loss."""

    kls: list[float]  # for each question, the mean over its answer's tokens
    gradient: Parameters  # of the sum over all those tokens


class Question(NamedTuple):
    """A question and its answer, padded."""

    ids: Int[np.ndarray, " context"]
    positions: Int[np.ndarray, " rows"]  # those to compute
    answer_rows: Int[np.ndarray, " answer"]  # those of the computed rows that predict the answer
    answer_length: int
    teacher_logprobs: Float[np.ndarray, "answer vocabulary"]

    @staticmethod
    def of(target: Target, start: int, rows: int, context: int, answer_tokens: int) -> "Question":
        """Lay out a question that stands at `start`. The rows that pad it come after it, so it does not see them."""
        question = target.prompt.question
        computed = question + target.answer[:-1]
        ids = np.zeros(context, np.int32)
        ids[start : start + len(computed)] = computed
        offsets = np.arange(answer_tokens, dtype=np.int32)
        return Question(
            ids=ids,
            positions=np.minimum(np.arange(start, start + rows, dtype=np.int32), context - 1),  # the last is unused
            answer_rows=np.minimum(len(question) - 1 + offsets, len(computed) - 1),
            answer_length=len(target.answer),
            teacher_logprobs=np.pad(target.logprobs, ((0, answer_tokens - len(target.answer)), (0, 0))),
        )


class Student:
    """Computes an encoder's loss, for any values of its floating arrays."""

    def __init__(self, model: Model, encoder: Encoder, answer_tokens: int) -> None:
        self._model = model
        self._encoder = encoder
        self._answer_tokens = answer_tokens
        self._traced = jax.tree.map(jnp.asarray, TracedHook.of(encoder))
        self._row_buckets = row_buckets(model.config.context)
        self._context_buckets = context_buckets(model.config.context)
        self._exact_kv: dict[TokenIds, KV] = {}  # of the few prefixes and preambles

    def initial_parameters(self) -> Parameters:
        parameters = [
            leaf.astype(jnp.float32) if jnp.issubdtype(leaf.dtype, jnp.floating) else None
            for leaf in jax.tree.leaves(self._traced)
        ]
        if not jax.tree.leaves(parameters):
            name = type(self._encoder).__name__
            raise JblendError(f"the encoder {name} has nothing to train: no field of it holds floating-point arrays")
        return parameters

    def encoder_with(self, parameters: Parameters) -> Encoder:
        """Return a copy of the encoder that has these values, as NumPy arrays."""
        return self._encoder._with_arrays(
            jax.tree.map(np.asarray, _with_parameters(self._traced, parameters, jnp.float32).arrays)
        )

    def kls(self, parameters: Parameters, example: Example) -> list[float]:
        """Return each question's KL, as a mean over its answer's tokens."""
        kv, questions = self._lay_out(parameters, example)
        return [float(_summed_kl(kv, self._model, question)) / question.answer_length for question in questions]

    def loss(self, parameters: Parameters, example: Example) -> Loss:
        kv, questions = self._lay_out(parameters, example)
        kls = []
        kv_gradient = jax.tree.map(jnp.zeros_like, kv)
        for question in questions:
            summed_kl, question_gradient = _summed_kl_and_gradient(kv, self._model, question)
            kls.append(float(summed_kl) / question.answer_length)
            kv_gradient = add(kv_gradient, question_gradient)

        gradient = jax.tree.map(jnp.zeros_like, parameters)
        for chunk in example.chunks:
            ids, length, past = self._encoder_input(chunk)
            chunk_gradient = read_rows(kv_gradient, chunk.start, length, len(ids))
            gradient = add(
                gradient, _encoder_gradient(parameters, self._traced, self._model, ids, length, past, chunk_gradient)
            )
        return Loss(kls, gradient)

    def _lay_out(self, parameters: Parameters, example: Example) -> tuple[KV, list[Question]]:
        """Return the KV of the prefix and the encoded chunks, and the questions that read it, all padded."""
        config = self._model.config
        start = len(example.prefix) + sum(len(chunk.ids) for chunk in example.chunks)
        most_rows = max(len(target.prompt.question) + len(target.answer) - 1 for target in example.targets)
        rows = self._row_buckets.fit(most_rows)
        context = self._context_buckets.fit(min(start + rows, config.context))

        zeros = jnp.zeros((config.layers, context, config.kv_heads, config.head_dim), self._model.dtype)
        kv = KV(zeros, zeros)
        if example.prefix:
            kv = write_rows(kv, self._prefill(example.prefix), 0, len(example.prefix))
        for chunk in example.chunks:
            chunk_kv = _encode(parameters, self._traced, self._model, *self._encoder_input(chunk))
            kv = write_rows(kv, chunk_kv, chunk.start, len(chunk.ids))
        return kv, [Question.of(target, start, rows, context, self._answer_tokens) for target in example.targets]

    def _encoder_input(self, chunk: Chunk) -> tuple[np.ndarray, np.int32, KV | None]:
        """Return the fields of a chunk's `EncoderInput`."""
        length = len(chunk.ids)
        preamble_length = chunk.preamble_length
        bucket = min(self._row_buckets.fit(length), self._model.config.context - preamble_length)
        past = None
        if preamble_length:
            past = jax.tree.map(lambda array: array[:, :preamble_length], self._prefill(chunk.preamble))
        return padded(chunk.ids, bucket, 0), np.int32(length), past

    def _prefill(self, ids: TokenIds) -> KV:
        """Return the exact KV of tokens that start at position 0, with padding after it."""
        if ids not in self._exact_kv:
            _, self._exact_kv[ids] = ops.prefill(self._model, padded(ids, self._row_buckets.fit(len(ids)), 0))
        return self._exact_kv[ids]


def _with_parameters(encoder: TracedHook, parameters: Parameters, dtype: Any) -> TracedHook:
    leaves, structure = jax.tree.flatten(encoder)
    merged = [leaf if new is None else new.astype(dtype) for leaf, new in zip(leaves, parameters, strict=True)]
    return jax.tree.unflatten(structure, merged)


@jax.jit
def _encode(parameters: Parameters, encoder: TracedHook, model: Model, ids: Array, length: Array, past: KV) -> KV:
    """Encode a chunk as the engine does, which gives an encoder's floating arrays the model's dtype."""
    return run_encoder(_with_parameters(encoder, parameters, model.dtype), model, ids, length, past)


@jax.jit
def _encoder_gradient(
    parameters: Parameters, encoder: TracedHook, model: Model, ids: Array, length: Array, past: KV, kv_gradient: KV
) -> Parameters:
    _, pull_back = jax.vjp(lambda parameters: _encode(parameters, encoder, model, ids, length, past), parameters)
    return pull_back(kv_gradient)[0]


@jax.jit
def _summed_kl(kv: KV, model: Model, question: Question) -> Array:
    """Sum KL(full prefill || blend) over the answer's tokens."""
    hidden, _ = ops.blend(model, question.ids, kv, question.positions)
    return summed_kl_of(hidden, model, question)


def summed_kl_of(hidden: Array, model: Model, question: Question) -> Array:
    """Do `_summed_kl`, from the final hidden states of the question's rows."""
    logprobs = jax.nn.log_softmax(ops.logits(model, hidden[question.answer_rows]))
    kls = (jnp.exp(question.teacher_logprobs) * (question.teacher_logprobs - logprobs)).sum(1)
    return jnp.where(jnp.arange(len(kls)) < question.answer_length, kls, 0).sum()


_summed_kl_and_gradient = jax.jit(jax.value_and_grad(_summed_kl))
