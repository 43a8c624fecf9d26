"""Measure every speed figure of the docs on this CPU, and write their tables with its name. It needs Linux.

Each part's result is kept, so the same command resumes. The pages are written only when all parts are done.
"""

import argparse
import hashlib
import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

# The checkout's root, for `scripts.benchmarks`. It goes last, so that an installed jblend keeps its built kernels.
sys.path.append(str(Path(__file__).resolve().parents[1]))

from jblend import JblendError
from pallas_kernels.cpu import library
from scripts.benchmarks import figure_tables
from scripts.benchmarks.figure_parts import PARTS, Options, run_part
from scripts.benchmarks.peers import usable_cores

ROOT = Path(__file__).resolve().parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
SOURCE_SUFFIXES = (".py", ".cc", ".h", ".json")


def describe_machine() -> str:
    """Name the CPU, its cores and the instructions that the native kernels use."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    # A virtual machine may give only the brand as its name.
    generation = f"family {fields.get('cpu family')}, model {fields.get('model')}"
    return f"{usable_cores()} cores of {fields.get('model name')} ({generation}, {library.instruction_sets()[0]})"


def results_folder(machine: str, method: str) -> Path:
    """Return where results are kept. Another machine, method or version of jblend has another folder."""
    digest = hashlib.sha256((machine + method).encode())
    for path in sorted([*ROOT.glob("jblend/**/*"), *ROOT.glob("pallas_kernels/**/*")]):
        if path.suffix in SOURCE_SUFFIXES:
            digest.update(path.read_bytes())
    return ROOT / "build/figures" / digest.hexdigest()[:16]


def measure_missing(folder: Path, options: Options, again: list[str]) -> dict[str, Any]:
    """Run the parts that have no result yet, or that `again` names, and return the results of all."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.json" for name in PARTS}
    for name, path in paths.items():
        if name in again or not path.exists():
            print(f"measuring {name}", flush=True)
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                path.write_text(json.dumps(process.submit(run_part, name, options).result()))
    return {name: json.loads(path.read_text()) for name, path in paths.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="rounds to take the median of")
    parser.add_argument("--llama", default=shutil.which("llama-server"), help="llama.cpp's server; it needs `gguf` too")
    parser.add_argument(
        "--again", action="append", default=[], choices=PARTS, help="measure this part anew, as after an edit to it"
    )
    arguments = parser.parse_args()

    machine = describe_machine()
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "transformers"))
    method = f"with {versions} and {'llama.cpp' if arguments.llama else 'no llama.cpp'}"
    folder = results_folder(machine, f"{method} {arguments.repeats}")
    results = measure_missing(folder, Options(arguments.repeats, arguments.llama), arguments.again)
    blocks = figure_tables.make_blocks(machine, method, results)
    for page in PAGES:
        page.write_text(figure_tables.fill(page.read_text("utf-8"), blocks), "utf-8")
        print(f"wrote {page.relative_to(ROOT)}")


if __name__ == "__main__":  # the parts' processes import this file
    try:
        main()
    except (JblendError, library.NotBuilt) as error:
        sys.exit(str(error))
