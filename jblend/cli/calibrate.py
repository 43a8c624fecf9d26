"""`jblend calibrate`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jblend import JblendError, errors
from jblend.cli import options
from jblend.cli.terminal import quiet, show
from jblend.config.settings import Settings
from jblend.engine.startup import start
from jblend.learn.corpus import read_passages
from jblend.profiles import save_profile

MOST_PROMPTS = 256


def calibrate(
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Text, or tasks as .json or .jsonl. By default ten sample documents."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new .json file. By default named for MODEL.")
    ] = None,
    prompts: Annotated[int, Option(help="How many to learn from. Up to 8 more are held out.")] = 24,
    part: Annotated[tuple[float, float], Option(metavar="START END", help="The share of each file to use.")] = (0, 1),
    layer: Annotated[
        list[int] | None, Option(help="Repeat it to name the critical layers, in place of finding them.")
    ] = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
) -> None:
    """Learn a model's profile against full prefill, with no labels."""
    from jblend.learn import calibration  # loads jax

    errors.require_int("--prompts", prompts, 1, MOST_PROMPTS)
    if not 0 <= part[0] < part[1] <= 1:
        raise errors.invalid_value("--part", "a start and a later end from 0 to 1, such as 0 0.5", part)
    output = output or Path(f"{os.path.basename(os.path.abspath(model))}-profile.json")
    if output.suffix != ".json" or not os.access(output.parent, os.W_OK):
        raise errors.invalid_value("--output", "a .json file in a folder that can be written to", str(output))
    if taken := [each for each in (output, output.with_suffix(".safetensors")) if os.path.lexists(each)]:
        raise JblendError(f"{taken[0]} exists; remove it, or name another --output")
    passages = read_passages(files or [], part)
    settings: dict[str, Any] = {"dtype": dtype} | options.settings(setting)
    started = start(model, Settings.parse(settings))
    with quiet("jblend.backends.chunks"):
        profile, trial = calibration.calibrate(started, passages, prompts, layer or None)
    source = {
        "files": [each.name for each in files or []],
        "part": part,
        "prompts": prompts,
        "layers_given": bool(layer),
    }
    save_profile(output, profile, started.processors[0].config, started.weights, {"source": source, "held_out": trial})
    show(f"Critical layers: {', '.join(map(str, profile.critical_layers))}")
    show(f"KL to full prefill, as a geometric mean over {trial['questions']} held-out questions:")
    for name, value in trial["geometric_mean_kl"].items():
        show(f"  {name:22} {value:.4f}" + ("  (kept)" if name == trial["kept"] else ""))
    show(f"To use it: Engine.from_pretrained({model!r}, profile={str(output)!r})")
