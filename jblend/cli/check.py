"""`jblend check`."""

from typing import Annotated, Any

from typer import Argument

from jblend import JblendError
from jblend.cli import options
from jblend.cli.terminal import quiet, show
from jblend.config.settings import Settings
from jblend.engine.startup import start


def check(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    dtype: options.Dtype = None,
    setting: options.Settings = None,
) -> None:
    """Prove that blending and the kernels are right for this model, on this device."""
    from jblend.diagnostics import checking  # loads jax

    settings: dict[str, Any] = {"dtype": dtype, "prefix_cache": False} | options.settings(setting)
    started = start(model, Settings.parse(settings))
    with quiet("jblend.backends.chunks"):
        findings = list(checking.check(started))
    show(str(started.runner))
    for each in findings:
        if each.error is None:
            show("skipped  only XLA's kernels are in use, so there are none to compare with them")
        else:
            show(f"{'FAILED' if each.failed else 'ok':8} {each.claim}: off by {each.error:.1e}, limit {each.limit:.0e}")
    if failed := sum(each.failed for each in findings):
        raise JblendError(f"{failed} of {len(findings)} checks failed, so do not trust this model's blends here")
