"""Size buckets. Work is padded up to the next bucket, so that a few compiled executables serve every size."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Buckets:
    """The ascending sizes that one executable is compiled for. Each constructor makes `most` the last of them."""

    sizes: tuple[int, ...]

    @staticmethod
    def doubling(most: int) -> "Buckets":
        """Return the powers of two. They suit work that is cheap or bound by memory, where padding costs little."""
        return Buckets.listed((2**exponent for exponent in range(most.bit_length())), most)

    @staticmethod
    def graded(least: int, most: int, rungs: int) -> "Buckets":
        """Return buckets for matrix products: doubling while bound by memory, then up to `rungs` in each doubling."""
        base_stride = 32 if most <= 1024 else 128
        sizes = []
        size = least
        while size < most:
            sizes.append(size)
            if size < 2 * base_stride:
                size += min(size, base_stride // 2)
            else:
                last_power_of_two = 2 ** (size.bit_length() - 1)
                size += max(base_stride, last_power_of_two // rungs)
        return Buckets((*sizes, most))

    @staticmethod
    def listed(sizes: Iterable[int], most: int) -> "Buckets":
        """Return those of the ascending `sizes` that are below `most`, and then `most`."""
        return Buckets((*(size for size in sizes if size < most), most))

    def pieces(self, size: int) -> Iterator[range]:
        """Cut `range(size)` into ranges that fit in the largest bucket."""
        return cut(size, self.sizes[-1])

    def fit(self, size: int) -> int:
        """Return the smallest bucket that holds `size`. There must be one."""
        return self.sizes[bisect_left(self.sizes, size)]

    def up_to(self, size: int) -> tuple[int, ...]:
        """Return every bucket that work of at most `size` can be padded to."""
        return self.sizes[: bisect_left(self.sizes, size) + 1]


def cut(size: int, longest: int) -> Iterator[range]:
    """Cut `range(size)` into ranges of at most `longest`."""
    return (range(start, min(start + longest, size)) for start in range(0, size, longest))
