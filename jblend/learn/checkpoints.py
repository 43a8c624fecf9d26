"""The state of a training run, and the file that it resumes from."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jblend import errors
from jblend.errors import JblendError
from jblend.host import files
from jblend.host.array_files import ArrayFile, read_array_file, write_array_file
from jblend.learn.student import Parameters
from jblend.methods.files import named_arrays

KIND = "jblend checkpoint"
LONGEST_SHOWN = 20  # a longer value is a hash, which tells the user nothing


class TrainingState(NamedTuple):
    """All that a run needs to go on. The order of its examples follows from the seed."""

    step: int  # how many are done
    parameters: Parameters
    optimizer_state: Any
    written_questions: dict[str, str]  # by their passages' texts; a `ContextMaker` adds to it
    held_out: dict[str, float]  # what was measured before the first step


class Checkpoint:
    """The file beside a run's output. `identity` has all that the run's result depends on, by name."""

    def __init__(self, output: Path, identity: Mapping[str, Any]) -> None:
        self.path = _checkpoint_path(output)
        self._identity = identity

    def save(self, state: TrainingState) -> None:
        table = {"step": state.step, "written_questions": state.written_questions, "held_out": state.held_out}
        metadata = {"identity": json.dumps(self._identity), "state": json.dumps(table)}
        write_array_file(self.path, KIND, ArrayFile(named_arrays((state.parameters, state.optimizer_state)), metadata))

    def load(self, initial: TrainingState) -> TrainingState:
        """Return the saved state, or `initial` if there is none. Refuses that of another run."""
        if not os.path.lexists(self.path):
            return initial
        try:
            arrays, metadata = read_array_file(self.path, KIND)
            self._require_same_run(json.loads(metadata["identity"]))
        except JblendError as error:
            raise JblendError(f"cannot resume: {error}. To start again, remove it or name another output") from None
        like = (initial.parameters, initial.optimizer_state)
        leaves = [jnp.asarray(arrays[name]) for name in named_arrays(like)]
        parameters, optimizer_state = jax.tree.unflatten(jax.tree.structure(like), leaves)
        return TrainingState(parameters=parameters, optimizer_state=optimizer_state, **json.loads(metadata["state"]))

    def remove(self) -> None:
        with files.reporting_errors("remove", self.path):
            self.path.unlink(missing_ok=True)

    def _require_same_run(self, saved: Mapping[str, Any]) -> None:
        for name, value in self._identity.items():
            if saved.get(name) != value:
                values = f" ({saved.get(name)}, not {value})" if len(str(value)) <= LONGEST_SHOWN else ""
                raise JblendError(f"{self.path} is of a run that differs in its {name}{values}")


def require_new_output(output: Path) -> None:
    """Refuse a path that training could not write in the end, or that it would overwrite."""
    if output.suffix != ".safetensors":
        raise errors.invalid_value("the output", "a .safetensors file", str(output))
    if os.path.lexists(output):
        raise JblendError(f"{output} exists; remove it, or name another output")
    if not os.path.isdir(output.parent) or not os.access(output.parent, os.W_OK | os.X_OK):
        raise JblendError(f"cannot write {output}: {output.parent} is not a folder that can be written to")


def _checkpoint_path(output: Path) -> Path:
    return output.with_name(output.name + ".checkpoint")
