"""Compute means and paired bootstrap intervals over the rows of one model on one task."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jblend import errors
from jblend.errors import JblendError
from jblend.evaluation import joining
from jblend.evaluation.methods import NO_RECOMPUTE, RANDOM, MethodKey
from jblend.evaluation.metrics import ALL_METRICS, ANSWER_METRICS, LEAD_METRICS
from jblend.evaluation.rows import Row, method_key, recorded_metrics

RESAMPLES = 2000
MIN_RIGHT_SCORE = 0.5
RIGHT_ONLY_IF_WHOLE = ("exact_match", "string_match")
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

    def __init__(self, rows: Sequence[Row], metric: str | None = None, template: Row | None = None) -> None:
        """Keep the questions that have every method, so that all figures are over the same ones.

        `rows` are one for each question. `metric` is the score to lead with, and by default the task's.
        `template` names the model, the task and the methods, where `rows` may be empty.
        """
        described = [template] if template else rows
        self.model = described[0]["model"]
        self.task = described[0]["task"]
        self.methods = list(dict.fromkeys(method_key(result) for row in described for result in row["results"]))
        self.full_prefill = self.methods[0]
        hashes = {name: source_hash for row in described for name, source_hash in recorded_metrics(row).items()}
        self.user_metrics = list(hashes)
        task_metric = described[0]["settings"]["task"]["metric"]
        self.metric = metric or task_metric  # the answer metric that the report leads with
        self.all_metrics = list(dict.fromkeys([*ALL_METRICS, task_metric, *self.user_metrics]))

        self.rows = [
            joining.with_methods(joining.without_outdated_scores(row, hashes), self.methods)
            for row in rows
            if len(joining.results_by_key(row)) == len(self.methods)
        ]
        self.left_out = len(rows) - len(self.rows)  # how many questions lack some method
        self._bootstrap = Bootstrap(len(self.rows))

    def require_lead_metric(self) -> None:
        """Refuse to lead with a metric that is not a score from 0 to 1, or that some results lack."""
        scores = [name for name in self.all_metrics if name in ANSWER_METRICS or name not in ALL_METRICS]
        errors.require_known("score to lead with", [self.metric], scores)
        if self.metric not in self.user_metrics:
            return
        for method in self.methods:
            if self.lacks_scores(method, self.metric):
                raise JblendError(f"{method.selector} lacks scores of {self.metric}; run its sweep with that metric")
            for value in self.values(method, self.metric).tolist():
                errors.require_finite(f"to lead a report, {self.metric}", value, 0, 1)

    def lacks_scores(self, method: MethodKey, user_metric: str) -> bool:
        """Say whether some of a method's answers were not scored by the latest code of one of the user's metrics."""
        column = self.methods.index(method)
        results = (row["results"][column] for row in self.rows)
        return any(result.get(user_metric) is None and not result.get("error") for result in results)

    def values(self, method: MethodKey, metric: str) -> Float[np.ndarray, " examples"]:
        """Return a metric for each example. A missing one is 0 if it judges the answer, and otherwise NaN.

        A user's metric that was not run on all of the method's answers is NaN throughout.
        """
        if metric in self.user_metrics and self.lacks_scores(method, metric):
            return np.full(len(self.rows), np.nan)
        column = self.methods.index(method)
        values = np.array([row["results"][column].get(metric) for row in self.rows], float)
        if metric == "first_token_seconds":
            return np.where(self._timed_in_every_sweep, values, np.nan)
        return np.nan_to_num(values) if metric in (*LEAD_METRICS, "same_answer", *self.user_metrics) else values

    @cached_property
    def _timed_in_every_sweep(self) -> list[bool]:
        """Whether each question's times count. Joined sweeps may have timed different numbers of questions."""
        timed = min((row["settings"].get("timed", math.inf) for row in self.rows), default=0)
        return [row["index"] < timed for row in self.rows]

    def count(self, method: MethodKey, metric: str) -> int:
        """Count the questions that a mean is over."""
        return int(np.count_nonzero(~np.isnan(self.values(method, metric))))

    def count_failures(self, method: MethodKey) -> int:
        column = self.methods.index(method)
        return sum(1 for row in self.rows if row["results"][column].get("error"))

    def where_full_prefill_is_right(self) -> "Comparison":
        """Keep only the questions that full prefill gets right: the others cannot get worse, and so flatter reuse."""
        least = 1.0 if self.metric in RIGHT_ONLY_IF_WHOLE else MIN_RIGHT_SCORE
        right = np.flatnonzero(self.values(self.full_prefill, self.metric) >= least).tolist()
        return Comparison([self.rows[index] for index in right], self.metric, template=self.rows[0])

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
