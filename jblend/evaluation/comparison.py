"""Means and paired bootstrap intervals over the rows of one model on one task."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.evaluation.methods import NOTHING, RANDOM
from jblend.evaluation.rows import METRICS, Row
from jblend.evaluation.tasks.task import SCORES

RESAMPLES = 2000
RIGHT = {"word_f1": 0.5, "rouge_l": 0.5, "exact_match": 1.0, "string_match": 1.0}  # the least score of a right answer
# If none of n right answers is lost, up to 3 in n may still be (at 95%), though every resample says that none is.
ENOUGH_TO_CONFIRM, ENOUGH_TO_REFUTE = 300, 30
TOO_FEW = "too few examples to say"


class Name(NamedTuple):
    selector: str
    ratio: float
    preamble: str | None


class Interval(NamedTuple):
    """An estimate and its 95% percentile interval. One example has no interval, and none no estimate: those are NaN."""

    value: float
    low: float
    high: float


class Bootstrap:
    """Seeded resamples of so many examples."""

    def __init__(self, count: int) -> None:
        self._count = count

    @cached_property
    def _draws(self) -> Float[np.ndarray, "resamples examples"]:
        """How often each resample holds each example."""
        count, random = self._count, np.random.default_rng(0)
        draws = np.empty((RESAMPLES, count), np.float32)
        for row in draws:
            row[:] = np.bincount(random.integers(count, size=count), minlength=count)
        return draws

    def quotient(self, above: np.ndarray, below: np.ndarray) -> Interval:
        """Of sums, over the examples that have both."""
        both = ~np.isnan(above + below)
        pair = np.where(both[None], [above, below], 0)
        if not pair[1].sum():
            return Interval(np.nan, np.nan, np.nan)
        if both.sum() < 2:
            return Interval(float(pair[0].sum() / pair[1].sum()), np.nan, np.nan)
        tops, bottoms = (self._draws @ pair.T.astype(np.float32)).T
        low, high = np.percentile(tops[bottoms != 0] / bottoms[bottoms != 0], [2.5, 97.5])
        return Interval(float(pair[0].sum() / pair[1].sum()), float(low), float(high))


class Comparison:
    """Every figure uses the same resamples of the examples. A failed request scores 0, and has no other metric."""

    def __init__(self, rows: Sequence[Row], like: Row | None = None) -> None:
        self.rows, first = rows, like or rows[0]
        self.model, self.task, self.metric = first["model"], first["task"], first["settings"]["task"]["metric"]
        self.methods = [Name(each["selector"], each["ratio"], each["preamble"]) for each in first["results"]]
        self.full, self._bootstrap = self.methods[0], Bootstrap(len(rows))

    def values(self, method: Name, metric: str) -> Float[np.ndarray, " examples"]:
        at = self.methods.index(method)
        values = np.array([row["results"][at].get(metric) for row in self.rows], float)
        return np.nan_to_num(values) if metric in (*SCORES, "same_answer") else values

    def failed(self, method: Name) -> int:
        at = self.methods.index(method)
        return sum(bool(row["results"][at].get("error")) for row in self.rows)

    def where_right(self) -> "Comparison":
        """Only the questions that full prefill gets right: the others cannot get worse, and so flatter reuse."""
        right = self.values(self.full, self.metric) >= RIGHT[self.metric]
        return Comparison([row for row, kept in zip(self.rows, right, strict=True) if kept], self.rows[0])

    def control(self, method: Name) -> Name | None:
        """Random at the same ratio, behind the same preamble."""
        control = method._replace(selector=RANDOM)
        return control if control in self.methods and control != method else None

    def mean(self, method: Name, metric: str) -> Interval:
        return self._bootstrap.quotient(self.values(method, metric), np.ones(len(self.rows)))

    def difference(self, method: Name, other: Name, metric: str) -> Interval:
        return self._bootstrap.quotient(
            self.values(method, metric) - self.values(other, metric), np.ones(len(self.rows))
        )

    def factor(self, method: Name, other: Name, metric: str) -> Interval:
        """One mean over the other."""
        return self._bootstrap.quotient(self.values(method, metric), self.values(other, metric))

    def curves(self) -> dict[tuple[str, str | None], list[Name]]:
        """Each selector behind each preamble, by ascending ratio."""
        curves: dict[tuple[str, str | None], list[Name]] = {}
        for method in self.methods[1:]:
            if method.selector != NOTHING:
                curves.setdefault((method.selector, method.preamble), []).append(method)
        return {name: sorted(methods) for name, methods in curves.items()}

    def smallest_ratio(self, curve: list[Name]) -> str:
        """The smallest whose whole interval keeps 99% of full prefill's score."""
        scoring = np.count_nonzero(self.values(self.full, self.metric))
        kept = {each.ratio: self.factor(each, self.full, self.metric) for each in curve}
        if scoring >= ENOUGH_TO_CONFIRM and (shown := [ratio for ratio, share in kept.items() if share.low >= 0.99]):
            return f"{min(shown):g}"
        refuted = scoring >= ENOUGH_TO_REFUTE and all(share.high < 0.99 for share in kept.values())
        return "none of those tried" if refuted else TOO_FEW

    def figures(self) -> Iterator[tuple[Name, str, Interval, Interval, Interval | None]]:
        """For each method and metric: its mean, and its difference from full prefill and from Random."""
        for method in self.methods:
            for metric in METRICS:
                control = self.control(method)
                chance = control and self.difference(method, control, metric)
                yield method, metric, self.mean(method, metric), self.difference(method, self.full, metric), chance
