"""`jblend train`: fit a learned encoder, and write it to a file."""

import os
from collections.abc import Callable
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from jblend import Encoder, Engine, JblendError, errors
from jblend.cli import options
from jblend.cli.terminal import quiet, show
from jblend.config.settings import Settings
from jblend.config.training import CHECKPOINT_EVERY, TrainingSettings
from jblend.lookup import run_users_file


def train(
    method: Annotated[str, Argument(help="kvpacket, sempic, or FILE.py:NAME for your own encoder.")],
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Text, or tasks as .json, .jsonl or .parquet.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new .safetensors file. By default named for MODEL and METHOD.")
    ] = None,
    steps: Annotated[int, Option(help="How many updates to make.")] = TrainingSettings.steps,
    batch_size: Annotated[
        int, Option(help="The contexts in one step. Each has four questions.")
    ] = TrainingSettings.batch_size,
    learning_rate: Annotated[
        float, Option(help="Adam's, at the first step. It falls linearly to 0.")
    ] = TrainingSettings.learning_rate,
    answer_tokens: Annotated[
        int, Option(help="The most tokens of each answer that is learned from.")
    ] = TrainingSettings.answer_tokens,
    seed: Annotated[
        int, Option(help="Of the contexts, and of the first values of kvpacket and sempic.")
    ] = TrainingSettings.seed,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A setting of the method, such as rank=16.")
    ] = None,
    checkpoint_every: Annotated[int, Option(help="The steps between checkpoints.")] = CHECKPOINT_EVERY,
    part: Annotated[tuple[float, float], Option(metavar="START END", help="The share of each file to use.")] = (0, 1),
    encoding: options.Encoding = None,
    dtype: options.Dtype = None,
    setting: options.Settings = None,
) -> None:
    """Train an encoder against full prefill, with no labels. The same command resumes."""
    from jblend.learn import checkpoints, corpus, training  # loads jax

    settings = TrainingSettings(steps, batch_size, learning_rate, answer_tokens, seed)
    errors.require_int("--checkpoint-every", checkpoint_every, 1)
    if not 0 <= part[0] < part[1] <= 1:
        raise errors.invalid_value("--part", "a start and a later end from 0 to 1, such as 0 0.5", part)
    method_options = options.settings(option, "--option")
    is_users = ":" in method
    encoder = _users_encoder(method, method_options) if is_users else _built_in(method, method_options, seed)
    short_name = method.rpartition(":")[2].lower()
    output = output or Path(f"{os.path.basename(os.path.abspath(model))}-{short_name}.safetensors")
    checkpoints.require_new_output(output)

    passages = corpus.read_passages(files, part, encoding)
    engine = Engine.from_settings(model, Settings.parse({"dtype": dtype} | options.settings(setting)))
    with quiet("jblend.backends.chunks"):
        held_out = training.Trainer(engine, encoder, passages, settings).run(output, checkpoint_every, None).held_out

    show(f"KL to full prefill with nothing recomputed, as a mean over {held_out.questions} held-out questions:")
    show(f"  with no encoder  {held_out.plain_reuse:.4f}")
    show(f"  before training  {held_out.before:.4f}")
    show(f"  after training   {held_out.after:.4f}")
    if is_users:
        show(f"To use it: methods.load({str(output)!r}, like=your_untrained_encoder)")
    else:
        show(f"To use it: --selector {output}, or methods.load({str(output)!r})")


def _built_in(name: str, method_options: dict[str, Any], seed: int) -> Callable[[Any], Encoder]:
    from jblend.methods.files import LEARNED_METHODS

    errors.require_known("method", [name.lower()], [*LEARNED_METHODS, "FILE.py:NAME"])
    untrained = LEARNED_METHODS[name.lower()].untrained
    known = [parameter for parameter in signature(untrained).parameters if parameter != "model"]
    errors.require_known(f"option of {name}", method_options, known)
    return partial(untrained, **{"seed": seed} | method_options)


def _users_encoder(method: str, method_options: dict[str, Any]) -> Encoder | Callable[[Any], Encoder]:
    """Run FILE.py, and return its NAME: an encoder, a class to make one of, or a function of the model."""
    file_name, _, name = method.rpartition(":")
    path = Path(file_name).expanduser()
    found = run_users_file(path).get(name)
    if isinstance(found, Encoder):
        if method_options:
            raise JblendError(f"{name} is an instance, so it takes no --option")
        return found
    if isinstance(found, type) and issubclass(found, Encoder):
        with errors.running_users_code(f"making the encoder {name}"):
            return found(**method_options)
    if isinstance(found, type) or not callable(found):
        raise JblendError(f"{path} defines no Encoder, and no function that makes one, named {name!r}")
    return partial(found, **method_options)
