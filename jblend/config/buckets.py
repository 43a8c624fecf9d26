"""Size ladders. Work is padded up to a rung, so that a few executables serve every size."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Buckets:
    sizes: tuple[int, ...]

    @staticmethod
    def doubling(most: int) -> "Buckets":
        """For work that is cheap, or bound by memory, where padding costs little."""
        return Buckets((*(2**n for n in range(most.bit_length()) if 2**n < most), most))

    @staticmethod
    def graded(least: int, most: int, rungs: int) -> "Buckets":
        """For matrix products: doubling while they are bound by memory, then up to `rungs` in each doubling."""
        sizes, finest = [least], 32 if most <= 1024 else 128
        while (size := sizes[-1]) < most:
            stride = min(size, finest // 2) if size < 2 * finest else max(finest, 2 ** (size.bit_length() - 1) // rungs)
            sizes.append(size + stride)
        return Buckets((*sizes[:-1], most))

    @staticmethod
    def listed(sizes: Iterable[int], most: int) -> "Buckets":
        return Buckets((*(size for size in sizes if size < most), most))

    def pieces(self, size: int) -> Iterator[range]:
        """Cut work of any size into pieces that fit."""
        most = self.sizes[-1]
        return (range(start, min(start + most, size)) for start in range(0, size, most))

    def fit(self, size: int) -> int:
        return self.sizes[bisect_left(self.sizes, size)]

    def up_to(self, size: int) -> tuple[int, ...]:
        """Every rung that work of at most `size` can land on."""
        return self.sizes[: bisect_left(self.sizes, size) + 1]
