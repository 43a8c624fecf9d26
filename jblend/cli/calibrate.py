"""`jblend calibrate`: learn a profile for a model, and write it to a file."""

import math
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from jblend import Engine, JblendError, errors
from jblend.cli import options
from jblend.cli.terminal import quiet, show
from jblend.config.settings import Settings
from jblend.profiles import save_profile

DEFAULT_PROMPTS = 24
MAX_PROMPTS = 256


def calibrate(
    context: Context,
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Text, or tasks as .json or .jsonl. By default ten sample documents."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new .json file. By default named for MODEL.")
    ] = None,
    prompts: Annotated[
        int, Option(help="How many to fit to. If only --minutes is given, as many as there is time for.")
    ] = DEFAULT_PROMPTS,
    part: Annotated[tuple[float, float], Option(metavar="START END", help="The share of each file to use.")] = (0, 1),
    layer: Annotated[
        list[int] | None, Option(help="Repeat it to name the critical layers, in place of finding them.")
    ] = None,
    encoding: options.Encoding = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
    minutes: Annotated[float | None, Option(help="A time budget, from when the model has loaded.")] = None,
) -> None:
    """Learn a model's profile against full prefill, with no labels."""
    from jblend.learn import calibration, corpus  # loads jax

    if minutes is not None and not 0 < minutes < math.inf:
        raise errors.invalid_value("--minutes", "a number above 0", minutes)
    prompts_source = context.get_parameter_source("prompts")
    if minutes and prompts_source and prompts_source.name == "DEFAULT":
        prompts = MAX_PROMPTS
    errors.require_int("--prompts", prompts, 1, MAX_PROMPTS)
    if not 0 <= part[0] < part[1] <= 1:
        raise errors.invalid_value("--part", "a start and a later end from 0 to 1, such as 0 0.5", part)
    output = output or Path(f"{os.path.basename(os.path.abspath(model))}-profile.json")
    if output.suffix != ".json" or not os.access(output.parent, os.W_OK):
        raise errors.invalid_value("--output", "a .json file in a folder that can be written to", str(output))
    for path in (output, output.with_suffix(".safetensors")):
        if os.path.lexists(path):
            raise JblendError(f"{path} exists; remove it, or name another --output")

    files = files or []
    passages = corpus.read_passages(files, part, encoding)
    engine = Engine.from_settings(model, Settings.parse({"dtype": dtype} | options.settings(setting)))
    with quiet("jblend.backends.chunks"), quiet("jblend.engine.input_processor", everything=True):
        seconds = 60 * (minutes or math.inf)
        profile, trial, prompts = calibration.calibrate(engine, passages, prompts, layer or None, seconds)
    source = {"files": [path.name for path in files], "part": part, "prompts": prompts, "layers_given": bool(layer)}
    notes = {"source": source, "held_out": trial._asdict()}
    save_profile(output, profile, engine.input_processor.config, engine.info.weights_hash, notes)

    show(f"Critical layers: {', '.join(map(str, profile.critical_layers))}")
    show(f"KL to full prefill, as a geometric mean over {trial.questions} held-out questions:")
    for name, kl in trial.geometric_mean_kl.items():
        show(f"  {name:22} {kl:.4f}" + ("  (kept)" if name == trial.kept else ""))
    show(f"To use it: Engine.from_pretrained({model!r}, profile={str(output)!r})")
