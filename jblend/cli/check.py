"""`jblend check`: test blending and the kernels on a user's own model and device."""

from typing import Annotated, Any

from typer import Argument

from jblend import JblendError
from jblend.cli import options
from jblend.cli.terminal import quiet, show
from jblend.config.settings import Settings
from jblend.engine import Engine


def check(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    dtype: options.Dtype = None,
    setting: options.Settings = None,
) -> None:
    """Prove that blending and the kernels are right for this model, on this device."""
    from jblend.diagnostics import checking  # loads jax

    settings: dict[str, Any] = {"dtype": dtype, "prefix_cache": False} | options.settings(setting)
    engine = Engine.from_settings(model, Settings.parse(settings))
    with quiet("jblend.backends.chunks"):
        findings = list(checking.check_model(engine))
    show(engine.info.description)
    for finding in findings:
        if finding.error is None:
            show("skipped  only XLA's kernels are in use, so there are none to compare with them")
        else:
            verdict = "FAILED" if finding.failed else "ok"
            show(f"{verdict:8} {finding.claim}: off by {finding.error:.1e}, limit {finding.limit:.0e}")
    failures = [finding for finding in findings if finding.failed]
    if failures:
        raise JblendError(f"{len(failures)} of {len(findings)} checks failed, so do not trust this model's blends here")
