"""Compute means and paired bootstrap intervals over the rows of one model on one task."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jblend.evaluation.methods import NO_RECOMPUTE, RANDOM, MethodKey
from jblend.evaluation.metrics import LEAD_METRICS
from jblend.evaluation.rows import Row

RESAMPLES = 2000
MIN_RIGHT_SCORE = {"word_f1": 0.5, "rouge_l": 0.5, "official": 0.5, "exact_match": 1.0, "string_match": 1.0}
MIN_RETAINED_SHARE = 0.99  # of full prefill's score, for a ratio to be "within 1%"
# If none of n right answers is lost, up to 3 in n may still be (at 95%), though every resample says that none is.
MIN_EXAMPLES_TO_CONFIRM = 300
MIN_EXAMPLES_TO_REFUTE = 30
TOO_FEW = "too few examples to say"


class Interval(NamedTuple):
    """An estimate and its 95% percentile interval. One example has no interval, and none no estimate: those are NaN."""

    value: float
    low: float
    high: float


UNDEFINED = Interval(np.nan, np.nan, np.nan)


class Bootstrap:
    """Seeded resamples of `count` examples. Every call uses the same ones, so that its intervals are paired."""

    def __init__(self, count: int) -> None:
        self._count = count

    @cached_property
    def _multiplicities(self) -> Float[np.ndarray, "resamples examples"]:
        """How often each resample holds each example."""
        random = np.random.default_rng(0)
        multiplicities = np.empty((RESAMPLES, self._count), np.float32)
        for resample in multiplicities:
            resample[:] = np.bincount(random.integers(self._count, size=self._count), minlength=self._count)
        return multiplicities

    def quotient(
        self, numerators: Float[np.ndarray, " examples"], denominators: Float[np.ndarray, " examples"]
    ) -> Interval:
        """Estimate sum(numerators) / sum(denominators), over the examples where neither is NaN."""
        has_both = ~np.isnan(numerators + denominators)
        terms = np.where(has_both[None], [numerators, denominators], 0)  # [2, examples]
        if not terms[1].sum():
            return UNDEFINED
        estimate = float(terms[0].sum() / terms[1].sum())
        if has_both.sum() < 2:
            return Interval(estimate, np.nan, np.nan)
        numerator_sums, denominator_sums = (self._multiplicities @ terms.T.astype(np.float32)).T  # each [resamples]
        defined = denominator_sums != 0
        low, high = np.percentile(numerator_sums[defined] / denominator_sums[defined], [2.5, 97.5])
        return Interval(estimate, float(low), float(high))


class Comparison:
    """The statistics of all methods, for one model on one task. A failed request scores 0, and has no other metric."""

    def __init__(self, rows: Sequence[Row], template: Row | None = None) -> None:
        """`template` names the model, the task and the methods, where `rows` may be empty."""
        template = template or rows[0]
        self.rows = rows
        self.model = template["model"]
        self.task = template["task"]
        self.metric = template["settings"]["task"]["metric"]  # the answer metric that the report leads with
        self.methods = [
            MethodKey(result["selector"], result["ratio"], result["preamble"]) for result in template["results"]
        ]
        self.full_prefill = self.methods[0]
        self._bootstrap = Bootstrap(len(rows))

    def values(self, method: MethodKey, metric: str) -> Float[np.ndarray, " examples"]:
        """Return a metric for each example. A missing one is 0 if it judges the answer, and otherwise NaN."""
        column = self.methods.index(method)
        values = np.array([row["results"][column].get(metric) for row in self.rows], float)
        return np.nan_to_num(values) if metric in (*LEAD_METRICS, "same_answer") else values

    def count_failures(self, method: MethodKey) -> int:
        column = self.methods.index(method)
        return sum(1 for row in self.rows if row["results"][column].get("error"))

    def where_full_prefill_is_right(self) -> "Comparison":
        """Keep only the questions that full prefill gets right: the others cannot get worse, and so flatter reuse."""
        is_right = self.values(self.full_prefill, self.metric) >= MIN_RIGHT_SCORE[self.metric]
        return Comparison([self.rows[index] for index in np.flatnonzero(is_right).tolist()], template=self.rows[0])

    def random_baseline(self, method: MethodKey) -> MethodKey | None:
        """Return random selection at the same ratio and behind the same preamble, unless that is `method` itself."""
        baseline = method._replace(selector=RANDOM)
        return baseline if baseline in self.methods and baseline != method else None

    def mean(self, method: MethodKey, metric: str) -> Interval:
        return self._bootstrap.quotient(self.values(method, metric), np.ones(len(self.rows)))

    def difference(self, method: MethodKey, other: MethodKey | None, metric: str) -> Interval:
        """Estimate the mean of `method` minus `other`, paired by example. Without `other` it is undefined."""
        if other is None:
            return UNDEFINED
        differences = self.values(method, metric) - self.values(other, metric)
        return self._bootstrap.quotient(differences, np.ones(len(self.rows)))

    def multiple(self, method: MethodKey, other: MethodKey, metric: str) -> Interval:
        """Estimate the mean of `method` as a multiple of the mean of `other`."""
        return self._bootstrap.quotient(self.values(method, metric), self.values(other, metric))

    def curves(self) -> dict[tuple[str, str | None], list[MethodKey]]:
        """Group the methods by selector and preamble, each group by ascending ratio. Random is the only baseline."""
        curves: dict[tuple[str, str | None], list[MethodKey]] = {}
        for method in self.methods[1:]:
            if method.selector != NO_RECOMPUTE:
                curves.setdefault((method.selector, method.preamble), []).append(method)
        return {name: sorted(methods) for name, methods in curves.items()}

    def smallest_ratio(self, curve: list[MethodKey]) -> str:
        """Return the smallest ratio whose whole interval keeps 99% of full prefill's score, or why there is none."""
        scoring_examples = np.count_nonzero(self.values(self.full_prefill, self.metric))
        retained = {method.ratio: self.multiple(method, self.full_prefill, self.metric) for method in curve}
        confirmed = [ratio for ratio, share in retained.items() if share.low >= MIN_RETAINED_SHARE]
        if confirmed and scoring_examples >= MIN_EXAMPLES_TO_CONFIRM:
            return f"{min(confirmed):g}"
        all_refuted = all(share.high < MIN_RETAINED_SHARE for share in retained.values())
        return "none of those tried" if all_refuted and scoring_examples >= MIN_EXAMPLES_TO_REFUTE else TOO_FEW
