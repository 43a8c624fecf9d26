"""Show one request as a page: what was scored and recomputed, both answers, and where the blend's KV is wrong."""

import base64
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import rankdata

from jblend.engine import Engine
from jblend.errors import JblendError
from jblend.evaluation import metrics
from jblend.messages.completion import Blend
from jblend.messages.request import Sampling
from jblend.selectors import FullPrefill, Selector
from jblend.text.prompt import Prompt

CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}  # visible stand-ins
MAX_HEATMAP_COLUMNS = 1000  # where tokens outnumber them, each shows the largest error of several
DARKEST_SHADE = 20  # explain.html has a class for each shade from 0 to this
BLUE = "#0b57a4"


def render_explanation(engine: Engine, model_name: str, prompt: Prompt, sampling: Sampling, selector: Selector) -> str:
    """Answer by full prefill and by a blend, and return HTML that shows both. It loads nothing, and has no script."""
    processor = engine.input_processor
    tokens = processor.tokenize(prompt)
    assert processor.tokenizer is not None
    if not any(tokens.chunks):
        raise JblendError("the prompt has no documents, so there is no blend to explain")

    # Both requests score full prefill's answer, for the KL.
    positions = range(len(tokens.ids))
    with engine.inspecting(processor.make_request(tokens, sampling, FullPrefill(), continuations=(None,))) as full:
        true_kv = full.kv(positions)
    full_answer_ids = tuple(full.handle.result().token_ids)
    request = processor.make_request(tokens, sampling, selector, continuations=(full_answer_ids,))
    with engine.inspecting(request) as blended:
        blended_kv = blended.kv(positions)
    error = np.stack([_relative_error(*layer) for layer in zip(true_kv, blended_kv, strict=True)], axis=1)

    completion = blended.handle.result()
    token_texts = [piece.translate(CONTROL_PICTURES) for piece in processor.tokenizer.pieces(tokens.ids)]
    jinja = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = jinja.from_string(Path(__file__).with_name("explain.html").read_text(encoding="utf-8"))
    return template.render(
        model=model_name,
        selector=repr(selector),
        prompt=prompt,
        full_answer=full.handle.text,
        blended=completion,
        kl=metrics.kl(full.handle.continuation_logprobs()[0], blended.handle.continuation_logprobs()[0]),
        compute_share=metrics.compute_share(processor.config, request, completion.blend.recomputed),
        prefix="".join(token_texts[: len(tokens.prefix)]),
        question="".join(token_texts[len(tokens.ids) - len(tokens.question) :]),
        chunks=list(_describe_chunks(token_texts, completion.blend, error.mean((0, 1)))),
        shades=[to_hex(colormaps["Oranges"](0.55 * level)) for level in np.linspace(0, 1, DARKEST_SHADE + 1)],
        heatmap=_draw_heatmap(error, completion.blend),
    )


def _relative_error(
    true: Float[np.ndarray, "2 tokens kv_heads head_dim"], blended: Float[np.ndarray, "2 tokens kv_heads head_dim"]
) -> Float[np.ndarray, "2 tokens"]:
    """Return, for one layer's keys and values, the distance from the true ones as a share of their norm."""
    return np.sqrt(((blended - true) ** 2).sum((2, 3)) / ((true**2).sum((2, 3)) + 1e-20))


def _describe_chunks(
    token_texts: list[str], blend: Blend, error: Float[np.ndarray, " tokens"]
) -> Iterator[list[dict[str, Any]]]:
    """Yield what the page shows of each chunk's tokens. Scores differ in scale by selector, so shades go by rank."""
    first_position = blend.chunks[0][0]  # where `scores` starts
    recomputed = set(blend.recomputed)
    quantiles = (rankdata(blend.scores, "min") - 1) / max(len(blend.scores) - 1, 1)
    for start, stop in blend.chunks:
        yield [
            {
                "text": token_texts[position],
                "position": position,
                "score": blend.scores[position - first_position],
                "shade": round(DARKEST_SHADE * quantiles[position - first_position] ** 3),  # only the top is dark
                "recomputed": position in recomputed,
                "error": error[position],
            }
            for position in range(start, stop)
        ]


def _draw_heatmap(error: Float[np.ndarray, "2 layers tokens"], blend: Blend) -> str:
    """Draw the error of keys and of values under a strip of the recomputed positions. Returns a PNG in base64."""
    _, layers, tokens = error.shape
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    strip, *panels = figure.subplots(3, sharex=True, height_ratios=(1, 9, 9))
    strip.vlines(blend.recomputed, 0, 1, color=BLUE, linewidth=0.6)
    strip.set(yticks=[0.5], yticklabels=["recomputed"], ylim=(0, 1))

    tokens_per_column = math.ceil(tokens / MAX_HEATMAP_COLUMNS)
    error_by_column = np.maximum.reduceat(error, np.arange(0, tokens, tokens_per_column), axis=2)
    for axes, cells, name in zip(panels, error_by_column, ("keys", "values"), strict=True):
        image = axes.imshow(
            cells, "magma_r", aspect="auto", interpolation="nearest", origin="lower",
            extent=(-0.5, tokens - 0.5, -0.5, layers - 0.5), vmin=0, vmax=max(np.percentile(cells, 99.5), 1e-3),
        )  # fmt: skip
        axes.vlines(np.unique(blend.chunks) - 0.5, -0.5, layers - 0.5, color=BLUE, linewidth=0.8)
        axes.set_ylabel(f"{name}, by layer")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, ax=axes, label="relative error", pad=0.01, extend="max")
    panels[1].set_xlabel("position in the prompt; blue lines are chunk borders")
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    return base64.b64encode(png.getvalue()).decode()
