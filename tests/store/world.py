"""Prompts, corpora and file systems for the store's tests."""

import threading

import numpy as np
from fsspec import register_implementation
from fsspec.implementations.memory import MemoryFileSystem

from jblend import Sampling

FEW = Sampling(5, ignore_eos=True)


def assert_same(got, want):
    """Streaming moves the borders between steps, which changes only rounding."""
    assert (got.token_ids, got.blend.recomputed) == (want.token_ids, want.blend.recomputed)
    np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-4)
    np.testing.assert_allclose(got.blend.scores, want.blend.scores, rtol=1e-4, atol=1e-7)


def chunk_files(store):
    return sorted(store.glob("chunks/*/*.safetensors"))


def sentences(seed, count):
    random = np.random.default_rng(seed)
    word = lambda: "".join(random.choice(list("abcdefghij"), random.integers(2, 7)))
    return [" ".join(word() for _ in range(random.integers(3, 7))).capitalize() + "." for _ in range(count)]


class Remote(MemoryFileSystem):
    """`remote://`, where `before_read(path, start, end)` and `before_write(path)` can watch, block or fail."""

    protocol, cachable = "remote", False
    before_read = before_write = staticmethod(lambda *_: None)
    # A server lists a folder at one moment. fsspec's memory raises a KeyError if a file goes while it looks.
    _listing = threading.RLock()

    @classmethod
    def _strip_protocol(cls, path):
        return MemoryFileSystem._strip_protocol(path.replace("remote://", "memory://"))

    def cat_file(self, path, start=None, end=None, **options):
        Remote.before_read(path, start, end)
        return super().cat_file(path, start, end, **options)

    def ls(self, path, detail=True, **options):
        with self._listing:
            return super().ls(path, detail, **options)

    def info(self, path, **options):
        with self._listing:
            return super().info(path, **options)

    def cp_file(self, source, target, **options):
        with self._listing:
            return super().cp_file(source, target, **options)

    def _rm(self, path):
        with self._listing:
            return super()._rm(path)

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            Remote.before_write(path)
        return super()._open(path, mode, **options)


class Gate:
    """Holds the reads of whole KV, which alone are so large, until their chunk is let through."""

    def __init__(self, least):
        self._least, self._open, self._changed = least, set(), threading.Condition()

    def __call__(self, path, start, end):
        if end and end - start >= self._least:
            with self._changed:
                self._changed.wait_for(lambda: any(each in path for each in self._open), 60)

    def let(self, key=b""):
        with self._changed:
            self._open.add(key.hex())
            self._changed.notify_all()


register_implementation("remote", Remote, clobber=True)
