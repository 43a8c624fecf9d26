"""`jblend calibrate`: learn a profile for a model, and write it to a file."""

import logging
import math
import os
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from jblend import Engine, JblendError, errors
from jblend.cli import options
from jblend.cli.terminal import quiet, show
from jblend.config.settings import Settings
from jblend.host.interrupts import uninterrupted
from jblend.profiles import Profile, save_profile
from jblend.profiles.files import read_notes

if TYPE_CHECKING:
    from jblend.learn.calibration import Trial

log = logging.getLogger(__name__)

DEFAULT_PROMPTS = 24
MAX_PROMPTS = 256
STEPS_PER_PROMPT = 5
MAX_STEPS = 10_000
CLOSED_FORM_SHARE = 0.3  # of a time budget. The adapter has the rest.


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
    quick: Annotated[bool, Option("--quick", help="Only fit in closed form, and train no encoding adapter.")] = False,
    steps: Annotated[
        int | None,
        Option(help=f"Of the adapter's training: {STEPS_PER_PROMPT} for each prompt, or as many as --minutes allow."),
    ] = None,
    base: Annotated[
        Path | None, Option("--from", help="A profile that --quick wrote. Only its adapter is then trained.")
    ] = None,
) -> None:
    """Learn a model's profile against full prefill, with no labels."""
    from jblend.learn import adapting, calibration, corpus  # loads jax

    if minutes is not None and not 0 < minutes < math.inf:
        raise errors.invalid_value("--minutes", "a number above 0", minutes)
    prompts_source = context.get_parameter_source("prompts")
    has_prompts = not prompts_source or prompts_source.name != "DEFAULT"
    if quick and (base or steps is not None):
        raise JblendError("--quick trains no adapter, so it takes neither --steps nor --from")
    if base and (has_prompts or layer):
        raise JblendError(
            "--from keeps that profile's correction and layers, so it takes neither --prompts nor --layer"
        )
    prompts = errors.require_int("--prompts", MAX_PROMPTS if minutes and not has_prompts else prompts, 1, MAX_PROMPTS)
    if steps is None:
        steps = MAX_STEPS if minutes and not has_prompts else STEPS_PER_PROMPT * prompts
    errors.require_int("--steps", steps, 1, MAX_STEPS)
    if not 0 <= part[0] < part[1] <= 1:
        raise errors.invalid_value("--part", "a start and a later end from 0 to 1, such as 0 0.5", part)
    output = output or Path(f"{os.path.basename(os.path.abspath(model))}-profile.json")
    _require_new(output)

    files = files or []
    passages = corpus.read_passages(files, part, encoding)
    given = {"dtype": dtype} | options.settings(setting) | ({"profile": base} if base else {})
    # The correction is fitted to plain KV, whatever adapter ships for the model.
    engine = Engine.from_settings(model, Settings.parse(given | {"encoding_adapter": False}))
    seconds = 60 * (minutes or math.inf)
    deadline = monotonic() + seconds
    source = {"files": [path.name for path in files], "part": part}
    with quiet("jblend.backends.chunks"), quiet("jblend.engine.input_processor", everything=True):
        if base:
            profile = engine.input_processor.profile
            notes = read_notes(base)
        else:
            budget = seconds if quick else seconds * CLOSED_FORM_SHARE
            profile, trial, prompts = calibration.calibrate(engine, passages, prompts, layer or None, budget)
            notes = {"source": source | {"prompts": prompts, "layers_given": bool(layer)}, "held_out": trial._asdict()}
            _save(output, profile, engine, notes)  # so that a run which stops in training has not lost it
            show(f"Critical layers: {', '.join(map(str, profile.critical_layers))}")
            _show_trial(trial)

        obstacle = None if quick else adapting.why_untrainable(engine, profile)
        if obstacle and base:
            raise JblendError(f"no encoding adapter can be trained, since {obstacle}")
        if obstacle:
            show(f"No encoding adapter is trained, since {obstacle}.")
        elif not quick:
            if not base:
                log.info("%s has all but the encoding adapter; if this run stops, --from goes on from there", output)
            profile, trial, steps = adapting.add_adapter(engine, profile, passages, steps, deadline - monotonic())
            notes["adapter"] = source | {"steps": steps} | trial._asdict()
            _save(output, profile, engine, notes)
            _show_trial(trial)
    show(f"To use it: Engine.from_pretrained({model!r}, profile={str(output)!r})")


def _require_new(output: Path) -> None:
    if output.suffix != ".json" or not os.access(output.parent, os.W_OK):
        raise errors.invalid_value("--output", "a .json file in a folder that can be written to", str(output))
    for path in (output, output.with_suffix(".safetensors")):
        if os.path.lexists(path):
            raise JblendError(f"{path} exists; remove it, or name another --output")


def _save(output: Path, profile: Profile, engine: Engine, notes: dict[str, Any]) -> None:
    with uninterrupted():  # its two files must agree
        save_profile(output, profile, engine.input_processor.config, engine.info.weights_hash, notes)


def _show_trial(trial: "Trial") -> None:
    show(f"KL to full prefill, as a geometric mean over {trial.questions} held-out questions:")
    for name, kl in trial.geometric_mean_kl.items():
        show(f"  {name:22} {kl:.4f}" + ("  (kept)" if name == trial.kept else ""))
