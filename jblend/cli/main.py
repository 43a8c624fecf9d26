"""The entry point of the `jblend` command, and its table of subcommands."""

import gc
import sys

import typer

from jblend.cli import store
from jblend.cli.ask import ask
from jblend.cli.bench import bench
from jblend.cli.calibrate import calibrate
from jblend.cli.check import check
from jblend.cli.demo import demo
from jblend.cli.evaluate import evaluate, report
from jblend.cli.explain import explain
from jblend.cli.generate import generate
from jblend.cli.index import index
from jblend.cli.serve import serve
from jblend.cli.simulate import simulate
from jblend.cli.terminal import printable, progress
from jblend.cli.train import train
from jblend.errors import JblendError

app = typer.Typer(
    help="Answer sooner from cached documents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS = (demo, ask, generate, serve, index, check, bench, simulate, evaluate, report, explain, calibrate, train)
for command in COMMANDS:
    app.command(name="eval" if command is evaluate else command.__name__)(command)
app.add_typer(store.app, name="store")


def main() -> None:
    """Run the command in `sys.argv`. A `JblendError` becomes one line on standard error, and exit status 1."""
    gc.set_threshold(50_000)  # JAX makes little garbage as it starts, and Python would spend a second seeking it
    try:
        with progress():
            app(prog_name="jblend")
    except JblendError as error:
        sys.exit(f"jblend: {printable(' '.join(str(error).splitlines()))}")
