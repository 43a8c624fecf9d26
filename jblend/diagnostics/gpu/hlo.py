"""Find copies of large arrays in the text of a compiled program. Its entry computation has all that is in memory."""

import re
from math import prod

# An instruction's name, its type (an array's, or a tuple of them), its op and its operands.
INSTRUCTION = re.compile(r"(%\S+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)\)")
ARRAY = re.compile(r"\w+\[([\d,]*)\]")


def find_copies(hlo: str, sizes: set[int]) -> list[str]:
    """Return the program's instructions that make a new array with one of these numbers of elements."""
    copies = []
    for name, shape, op in re.findall(r"(%\S+) = \w+\[([\d,]+)\]\S* ([\w-]+)\(", _entry(hlo)):
        in_place = op in ("parameter", "bitcast", "get-tuple-element") or "scatter" in name
        if not in_place and prod(_lengths(shape)) in sizes:
            copies.append(f"{name} [{shape}]")
    return copies


def find_weight_copies(hlo: str, shapes: set[tuple[int, ...]]) -> list[str]:
    """Return the instructions that read a parameter of one of these shapes, and make an array at least as large.

    Going by what is read tells a widened weight from an activation of the same size. Custom calls are the products,
    by cuBLAS or a kernel, and their results may be of any size.
    """
    weight_sizes: dict[str, int] = {}  # of the weights and their views, by name
    copies = []
    for name, result, op, operands in INSTRUCTION.findall(_entry(hlo)):
        results = [_lengths(shape) for shape in ARRAY.findall(result)]
        read = [weight_sizes[operand] for operand in re.findall(r"%[\w.-]+", operands) if operand in weight_sizes]
        is_weight = op == "parameter" and results[0] in shapes
        if is_weight or (op == "bitcast" and read):
            weight_sizes[name] = prod(results[0])
        elif read and op != "custom-call" and max(map(prod, results)) >= min(read):
            copies.append(f"{name} {result}")
    return copies


def _entry(hlo: str) -> str:
    return hlo[hlo.index("\nENTRY") :]


def _lengths(shape: str) -> tuple[int, ...]:
    return tuple(int(length) for length in shape.split(",") if length)
