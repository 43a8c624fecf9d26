"""The base of the pydantic models that check users' files, with errors in jblend's words.

Nothing that the GPU check imports may import this, since that check must run where pydantic is not installed.
"""

import reprlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from jblend import errors
from jblend.errors import JblendError

# What a value must be, where pydantic's own words would be Python's and not those of a TOML or JSON file.
EXPECTED = {
    "bool_type": "True or False",
    "int_type": "a whole number",
    "float_type": "a finite number",
    "string_type": "a string",
    "string_unicode": "valid Unicode, with no lone surrogate",
    "list_type": "a list",
    "dict_type": "a table of names and values",
    "model_type": "a table of names and values",
}


class Schema(BaseModel):
    """A table in a user's file. It is strict: "3" is no number, and True is no 1.

    Make one with `parse`. A validator may raise `JblendError`, which passes through pydantic unchanged.
    """

    # Any limit on length makes pydantic encode each string, which finds lone surrogates.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, str_max_length=2**31)

    @classmethod
    def parse(cls, where: object, table: Any) -> Self:
        """Check `table`. An error opens with `where`, and names the field, its value and what it must be."""
        with errors.prefixed(where):
            if not isinstance(table, Mapping):
                raise errors.invalid_value("it", EXPECTED["dict_type"], table)
            errors.require_known("field", table, cls.model_fields)
            try:
                return cls.model_validate({name: _as_in_a_file(value) for name, value in table.items()})
            except ValidationError as error:
                raise JblendError(_describe(error.errors()[0])) from None


def _as_in_a_file(value: Any) -> Any:
    """Turn the tuples, ranges and NumPy values that a caller in Python may give into lists and plain numbers."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_as_in_a_file(item) for item in value]
    return value


def _describe(error: ErrorDetails) -> str:
    name, *path = error["loc"]
    field = str(name) + "".join(f"[{step!r}]" for step in path)
    if error["type"] == "missing":
        return f"{field} is missing"
    # The others read "Input should be greater than 0", or "List should have at least 1 item after validation, not 0".
    demand = error["msg"].partition(" should ")[2].partition(" after validation")[0]
    if error["type"] in EXPECTED:
        demand = f"be {EXPECTED[error['type']]}"
    return f"{field} must {demand}, not {reprlib.repr(error['input'])}"
