"""Show one prompt as a page: each method's answer, what it recomputed, and its KV's error before and after that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.colors import to_hex
from scipy.stats import rankdata

from jblend.engine import Engine, Handle, InputProcessor
from jblend.errors import JblendError
from jblend.evaluation import metrics
from jblend.evaluation.error_map import ErrorMap, draw_error_maps
from jblend.hooks import Method
from jblend.lookup import at_ratio
from jblend.messages.completion import Completion
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill
from jblend.text.prompt import Prompt, TokenPrompt, positions_in

CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}  # visible stand-ins
DARKEST_SHADE = 20  # explain.html has a class for each shade from 0 to this


class Contender(NamedTuple):
    """A method to show."""

    label: str
    method: Method
    processor: InputProcessor  # it has the method's preamble


class Outcome(NamedTuple):
    """One blend, measured against full prefill."""

    completion: Completion
    error: Float[np.ndarray, "2 layers tokens"]  # of keys, then of values
    kl: float
    compute_share: float

    @property
    def chunk_error(self) -> Float[np.ndarray, " 2"]:
        """The mean error of the chunk tokens' keys and of their values."""
        positions = np.concatenate([np.arange(start, stop) for start, stop in self.completion.blend.chunks])
        return self.error[:, :, positions].mean((1, 2))


class Explained(NamedTuple):
    """What the page shows of one method."""

    contender: Contender
    before: Outcome  # its cached KV as it is placed, with nothing recomputed
    after: Outcome


def render_explanation(
    engine: Engine, model_name: str, prompt: Prompt, sampling: Sampling, contenders: Sequence[Contender]
) -> str:
    """Answer by full prefill and by each method, and return HTML with them side by side.

    The page loads nothing, and has no script.
    """
    processor = engine.input_processor
    tokens = processor.tokenize(prompt)
    assert processor.tokenizer is not None
    if not any(tokens.chunks):
        raise JblendError("the prompt has no documents, so there is no blend to explain")

    # Every request scores full prefill's answer, for the KL.
    with engine.inspecting(processor.make_request(tokens, sampling, FullPrefill(), continuations=(None,))) as full:
        true_kv = full.kv(range(len(tokens.ids)))
    methods = []
    for contender in contenders:
        after = _measure(engine, contender, tokens, sampling, full.handle, true_kv)
        before = after
        if after.completion.blend.recomputed:
            unmended = contender._replace(method=at_ratio(contender.method, 0.0))
            before = _measure(engine, unmended, tokens, Sampling(1), full.handle, true_kv)
        methods.append(Explained(contender, before, after))

    maps = [
        ErrorMap(method.contender.label, method.before.error, method.after.error, method.after.completion.blend)
        for method in methods
    ]
    token_texts = [piece.translate(CONTROL_PICTURES) for piece in processor.tokenizer.pieces(tokens.ids)]
    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string(Path(__file__).with_name("explain.html").read_text(encoding="utf-8"))
    return template.render(
        model=model_name,
        prompt=prompt,
        full_answer=full.handle.text,
        methods=methods,
        prefix="".join(token_texts[: len(tokens.prefix)]),
        question="".join(token_texts[len(tokens.ids) - len(tokens.question) :]),
        chunks=list(zip(*(_describe_chunks(token_texts, method) for method in methods), strict=True)),
        shades=[to_hex(colormaps["Oranges"](0.55 * level)) for level in np.linspace(0, 1, DARKEST_SHADE + 1)],
        heatmap=draw_error_maps(maps),
    )


def _measure(
    engine: Engine,
    contender: Contender,
    tokens: TokenPrompt,
    sampling: Sampling,
    full: Handle,
    true_kv: Float[np.ndarray, "layers 2 tokens kv_heads head_dim"],
) -> Outcome:
    """Run one blend, and compare its KV and its log-probabilities with those of full prefill."""
    full_answer_ids = tuple(full.result().token_ids)
    request = contender.processor.make_request(tokens, sampling, contender.method, continuations=(full_answer_ids,))
    with engine.inspecting(request) as blended:
        blended_kv = blended.kv(range(len(request.prompt.ids)))
    completion = blended.handle.result()
    shown = completion
    if request.is_extra is not None:  # full prefill has no tokens to compare those with
        is_real = np.ones(len(request.prompt.ids), bool)
        is_real[request.prompt.chunk_positions] = ~request.is_extra
        blended_kv = blended_kv[:, :, is_real]
        blend = replace(
            completion.blend,
            recomputed=(is_real.cumsum() - 1)[completion.blend.recomputed].tolist(),
            scores=completion.blend.scores[~request.is_extra],
            chunks=list(tokens.chunk_spans),
        )
        shown = replace(completion, blend=blend)
    return Outcome(
        completion=shown,
        error=np.stack([_relative_error(*layer) for layer in zip(true_kv, blended_kv, strict=True)], axis=1),
        kl=metrics.kl(full.continuation_logprobs()[0], blended.handle.continuation_logprobs()[0]),
        compute_share=metrics.compute_share(contender.processor.config, request, completion.blend.recomputed),
    )


def _relative_error(
    true: Float[np.ndarray, "2 tokens kv_heads head_dim"], blended: Float[np.ndarray, "2 tokens kv_heads head_dim"]
) -> Float[np.ndarray, "2 tokens"]:
    """Return, for one layer's keys and values, the distance from the true ones as a share of their norm."""
    return np.sqrt(((blended - true) ** 2).sum((2, 3)) / ((true**2).sum((2, 3)) + 1e-20))


def _describe_chunks(token_texts: list[str], method: Explained) -> Iterator[list[dict[str, Any]]]:
    """Yield what the page shows of each chunk's tokens. Scores differ in scale by selector, so shades go by rank."""
    blend = method.after.completion.blend
    error_before = method.before.error.mean((0, 1))
    error_after = method.after.error.mean((0, 1))
    index_of = {position: index for index, position in enumerate(positions_in(blend.chunks).tolist())}
    recomputed = set(blend.recomputed)
    quantiles = (rankdata(blend.scores, "min") - 1) / max(len(blend.scores) - 1, 1)
    for start, stop in blend.chunks:
        yield [
            {
                "text": token_texts[position],
                "position": position,
                "score": blend.scores[index_of[position]],
                "shade": round(DARKEST_SHADE * quantiles[index_of[position]] ** 3),  # only the top is dark
                "recomputed": position in recomputed,
                "error_before": error_before[position],
                "error_after": error_after[position],
            }
            for position in range(start, stop)
        ]
