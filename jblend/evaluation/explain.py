"""One request as a page: what was scored and recomputed, both answers, and where the blend's KV is wrong."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace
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

from jblend.engine.startup import Started
from jblend.errors import JblendError
from jblend.evaluation import metrics
from jblend.messages.completion import Blend
from jblend.messages.request import Sampling
from jblend.scheduler.results import completion, unless_failed
from jblend.selectors import FullPrefill, Selector
from jblend.text.prompt import Prompt

CONTROL_PICTURES = {code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"}
COLUMNS = 1000  # of the map; where tokens outnumber them, each shows the largest error of several


def explain(started: Started, model: str, prompt: Prompt, sampling: Sampling, selector: Selector) -> str:
    """HTML with no script, which loads nothing."""
    processor, loop = replace(started.processors[0], studies=True), started.loop
    tokens = processor.tokenize(prompt)
    assert processor.tokenizer is not None
    if not any(tokens.chunks):
        raise JblendError("the prompt has no documents, so there is no blend to explain")
    everywhere = np.arange(len(tokens.ids))
    (full,) = unless_failed(
        loop.finish([processor.make_request(tokens, sampling, FullPrefill(), (None,))], loop.clock.now())
    )
    true = list(started.runner.read(full.last_pages, everywhere))
    request = processor.make_request(tokens, sampling, selector, (tuple(full.answer),))
    (blended,) = unless_failed(loop.finish([request], loop.clock.now()))
    layers = zip(true, started.runner.read(blended.last_pages, everywhere), strict=True)
    error = np.stack([kv_error(*each) for each in layers], 1)
    done = completion(blended)
    pieces = [each.translate(CONTROL_PICTURES) for each in processor.tokenizer.pieces(tokens.ids)]
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return page.from_string(Path(__file__).with_name("explain.html").read_text(encoding="utf-8")).render(
        model=model,
        selector=repr(selector),
        prompt=prompt,
        full=full.text,
        done=done,
        kl=metrics.kl(*(np.concatenate(each.distributions[0]) for each in (full, blended))),
        share=metrics.compute_share(processor.config, request, done.blend.recomputed),
        prefix="".join(pieces[: blended.span[0]]),
        question="".join(pieces[blended.span[1] :]),
        chunks=list(_chunks(pieces, done.blend, error.mean((0, 1)))),
        shades=[_shade(each) for each in np.linspace(0, 1, 21)],
        map=_map(error, done.blend),
    )


def kv_error(
    true: Float[np.ndarray, "2 tokens kv_heads head_dim"], blended: Float[np.ndarray, "2 tokens kv_heads head_dim"]
) -> Float[np.ndarray, "2 tokens"]:
    """For keys and for values, the distance from the true ones as a share of their length."""
    return np.sqrt(((blended - true) ** 2).sum((2, 3)) / ((true**2).sum((2, 3)) + 1e-20))


def _chunks(pieces: list[str], blend: Blend, error: np.ndarray) -> Iterator[list[dict[str, Any]]]:
    """Scores differ in scale between selectors, so colours go by rank."""
    first, recomputed = blend.chunks[0][0], set(blend.recomputed)
    ranks = (rankdata(blend.scores, "min") - 1) / max(len(blend.scores) - 1, 1)
    for start, stop in blend.chunks:
        yield [
            {
                "text": pieces[at],
                "position": at,
                "score": blend.scores[at - first],
                "shade": round(20 * ranks[at - first] ** 3),
                "recomputed": at in recomputed,
                "error": error[at],
            }
            for at in range(start, stop)
        ]


def _shade(share: float) -> str:
    return to_hex(colormaps["Oranges"](0.55 * share))


def _map(error: Float[np.ndarray, "2 layers tokens"], blend: Blend) -> str:
    """A PNG in base64."""
    figure, (_, layers, tokens) = Figure(figsize=(10, 5.2), layout="constrained"), error.shape
    marks, *maps = figure.subplots(3, sharex=True, height_ratios=(1, 9, 9))
    marks.vlines(blend.recomputed, 0, 1, color="#0b57a4", linewidth=0.6)
    marks.set(yticks=[0.5], yticklabels=["recomputed"], ylim=(0, 1))
    shown = np.maximum.reduceat(error, np.arange(0, tokens, -(-tokens // COLUMNS)), 2)
    for axes, values, name in zip(maps, shown, ("keys", "values"), strict=True):
        image = axes.imshow(
            values, "magma_r", aspect="auto", interpolation="nearest", origin="lower",
            extent=(-0.5, tokens - 0.5, -0.5, layers - 0.5), vmin=0, vmax=max(np.percentile(values, 99.5), 1e-3),
        )  # fmt: skip
        axes.vlines(np.unique(blend.chunks) - 0.5, -0.5, layers - 0.5, color="#0b57a4", linewidth=0.8)
        axes.set_ylabel(f"{name}, by layer")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, ax=axes, label="relative error", pad=0.01, extend="max")
    maps[1].set_xlabel("position in the prompt; blue lines are chunk borders")
    figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return base64.b64encode(png.getvalue()).decode()
