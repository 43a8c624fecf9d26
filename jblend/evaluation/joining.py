"""Join rows that hold different methods or metrics: the lines of one file, shards, or the files of several sweeps."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jblend.errors import JblendError
from jblend.evaluation.methods import MethodKey
from jblend.evaluation.rows import LocatedRow, Row, method_key, recorded_metrics

# The settings in which rows of one model and task may differ. Methods are compared one by one.
FREE_SETTINGS = ("methods", "metrics", "timed")


def join_rows(located_rows: Iterable[LocatedRow]) -> list[Row]:
    """Return one row for each example, with every method that any of its rows has.

    They are grouped by model and task, in order of first appearance, and each group is sorted by index.
    Rows of other settings are refused, and so are two different methods under one label.
    """
    groups: dict[tuple[str, str], dict[int, Row]] = {}
    known_methods: dict[tuple[str, str], dict[MethodKey, Any]] = {}
    for where, row in located_rows:
        subject = (row["model"], row["task"])
        group = groups.setdefault(subject, {})
        known = known_methods.setdefault(subject, {})
        first_row = next(iter(group.values()), row)
        change = describe_change(_fixed_settings(first_row), _fixed_settings(row))
        change = change or describe_changed_method(known, row["settings"]["methods"])
        if change:
            raise JblendError(f"{where}: {row['task']} was run with other settings before: {change}")
        known |= methods_by_key(row)
        group[row["index"]] = merge(group[row["index"]], row) if row["index"] in group else row
    return [group[index] for group in groups.values() for index in sorted(group)]


def merge(earlier: Row, later: Row) -> Row:
    """Join two rows of one example. Where both have a method, the earlier result stays.

    The user's metrics go the other way: the later row's scores replace those of another version of the code.
    """
    later_metrics = recorded_metrics(later)
    earlier = without_outdated_scores(earlier, later_metrics)
    results = results_by_key(earlier)
    for key, result in results_by_key(later).items():
        if key not in results:
            results[key] = result if later["device"] == earlier["device"] else {"device": later["device"]} | result
        elif result.get("answer") == results[key].get("answer"):
            results[key] = results[key] | {name: result[name] for name in later_metrics if name in result}

    methods = methods_by_key(earlier) | methods_by_key(later)
    settings = earlier["settings"] | {"methods": [methods[key] for key in results]}
    if "timed" in settings:
        settings["timed"] = min(settings["timed"], later["settings"].get("timed", settings["timed"]))
    if later_metrics:
        settings["metrics"] = recorded_metrics(earlier) | later_metrics
    return earlier | {"results": list(results.values()), "settings": settings}


def without_outdated_scores(row: Row, current: Mapping[str, str]) -> Row:
    """Return the row without the scores of those of the user's metrics whose code has another hash in `current`."""
    recorded = recorded_metrics(row)
    kept = {name: source_hash for name, source_hash in recorded.items() if current.get(name) in (None, source_hash)}
    outdated = recorded.keys() - kept.keys()
    if not outdated:
        return row
    results = [{name: value for name, value in result.items() if name not in outdated} for result in row["results"]]
    return row | {"results": results, "settings": row["settings"] | {"metrics": kept}}


def with_methods(row: Row, keys: Collection[MethodKey]) -> Row:
    """Return the row with just these of its methods, in this order."""
    results = results_by_key(row)
    methods = methods_by_key(row)
    settings = row["settings"] | {"methods": [methods[key] for key in keys]}
    return row | {"results": [results[key] for key in keys], "settings": settings}


def results_by_key(row: Row) -> dict[MethodKey, dict[str, Any]]:
    """Return each method's result."""
    return {method_key(result): result for result in row["results"]}


def methods_by_key(row: Row) -> dict[MethodKey, dict[str, Any]]:
    """Return what a row's settings record of each method."""
    return {method_key(method): method for method in row["settings"]["methods"]}


def describe_changed_method(known: Mapping[MethodKey, Any], methods: Iterable[dict[str, Any]]) -> str | None:
    """Describe the first of `methods` that has the label, ratio and preamble of a known one, and is not the same."""
    for method in methods:
        change = describe_change(known.get(method_key(method), method), method, method["selector"])
        if change:
            return f"{change} (a changed method needs another `label`)"
    return None


def describe_change(old: Any, new: Any, name: str = "") -> str | None:
    """Describe the first difference between two rows' settings, if any. `name` is the dotted path to these values."""
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        field = next(field for field in old | new if field not in old or field not in new or old[field] != new[field])
        return describe_change(old.get(field, "nothing"), new.get(field, "nothing"), f"{name}.{field}".lstrip("."))
    return f"{name} was {json.dumps(old, default=repr)[:200]} and is now {json.dumps(new, default=repr)[:200]}"


def _fixed_settings(row: Row) -> dict[str, Any]:
    return {name: value for name, value in row["settings"].items() if name not in FREE_SETTINGS}
