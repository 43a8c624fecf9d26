"""The files and the quota, without a model, and from several processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from jblend.config.model import ModelConfig
from jblend.store import entry, keys, upkeep
from jblend.store.folder import Folder, chunk_name
from tests import tiny
from tests.store.world import chunk_files

ROOT = Path(__file__).parents[2]
LIMIT = 200_000
WORKER = """
import sys, hashlib, numpy as np
from jblend.store import entry
from jblend.store.folder import Folder
folder, random = Folder.open(sys.argv[1]), np.random.default_rng(int(sys.argv[2]))
print("ready", flush=True)
input()
while True:
    key = hashlib.sha256(bytes([number := int(random.integers(60))])).digest()
    try:
        assert (folder.reader(key).read(["values"])["values"] == number).all()
    except (FileNotFoundError, entry.DamagedFile):
        kv = np.full((2, 10 + number, 2, 16), number, np.float32)
        folder.put(key, entry.serialize(key, {"ids": np.ones(1, np.int32), "keys": kv, "values": kv}, {}))
"""


def sample(number, tokens=4):
    key, kv = bytes([number]) * 32, np.random.default_rng(number).random((2, 2, tokens, 1, 2), np.float32)
    return key, entry.serialize(key, {"ids": np.arange(tokens, dtype=np.int32), "keys": kv[0], "values": kv[1]}, {})


def held(folder):
    return [key[0] for key, _ in folder.chunks()]


def test_every_field_of_a_config_is_in_the_key():
    config = ModelConfig.parse(tiny.CONFIG)
    values = {each.name: getattr(config, each.name) for each in fields(config) if each.name != "overflows_float16"}
    others = [replace(config, **{name: value + 1}) for name, value in values.items() if isinstance(value, int | float)]
    others += [replace(config, activation="gelu_tanh")]
    others += [replace(config, layer_ropes=(config.rope, second, None)) for second in (config.rope, None)]
    others += [replace(config, rope=replace(config.rope, theta=7)), *(config.windowed(9, sinks) for sinks in (0, 1))]
    assert len({keys.model_key(b"", each, "float32") for each in (config, *others)}) == len(others) + 1


def test_no_flipped_bit_and_no_cut_changes_what_is_read():
    key, good = sample(1)

    def read(data):
        reader = entry.Reader(key, lambda start, stop: data[start:stop])
        found = reader.read(reader.tensors) | {"layer": reader.read_layer_keys(1)}
        return reader.metadata, {name: (each.dtype, each.tolist()) for name, each in found.items()}

    want, refused = read(good), 0
    flips = (good[:at] + bytes([good[at] ^ 1 << bit]) + good[at + 1 :] for at in range(len(good)) for bit in range(8))
    for bad in [*flips, *(good[:at] for at in range(len(good)))]:
        try:
            assert read(bad) == want
        except (entry.DamagedFile, entry.NewerFormat):
            refused += 1
    assert refused > 8.9 * len(good)


@pytest.mark.parametrize("url", [False, True])
def test_the_least_recently_used_go_first_but_for_those_in_use_and_the_limit_outlives_a_restart(url, tmp_path, remote):
    where, size = remote[0] if url else str(tmp_path), len(sample(0)[1])
    folder = Folder.open(where, limit=3 * size)
    for number in range(3):
        folder.put(*sample(number))
    folder.catalog.touch([chunk_name(sample(0)[0])])
    assert folder.put(*sample(3), in_use={chunk_name(sample(1)[0])}) == 1
    assert held(folder) == [0, 1, 3]
    (again := Folder.open(where)).put(*sample(4))
    assert len(held(again)) == 3 and 4 in held(again)
    with pytest.raises(OSError, match="over the store's limit"):
        again.put(*sample(5, 500))
    assert held(Folder.open(where, limit=size)) == [4]


@pytest.mark.parametrize("junk", [None, b"", b"junk" * 2000])
def test_a_lost_catalog_is_listed_anew(junk, tmp_path):
    folder = Folder.open(str(tmp_path), limit=2 * len(sample(0)[1]))
    for number in range(2):
        folder.put(*sample(number))
    (catalog := tmp_path / "catalog-1.sqlite").unlink()
    if junk is not None:
        catalog.write_bytes(junk)
    folder.put(*sample(2))
    assert len(held(folder)) == 2


def test_a_writer_that_dies_after_its_rename_is_still_counted(tmp_path, monkeypatch):
    folder = Folder.open(str(tmp_path), limit=2 * len(sample(0)[1]))
    folder.create()

    def dying(draft, name):
        os.replace(folder.file_system.path(draft), folder.file_system.path(name))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder.file_system, "rename", dying)
        folder.put(*sample(0))
    monkeypatch.setattr("jblend.store.catalog.ABANDONED_SECONDS", 0)
    for number in (1, 2, 3):
        folder.put(*sample(number))
        assert len(held(folder)) == 2


def test_four_processes_that_are_killed_in_turn_keep_the_quota_and_damage_nothing(tmp_path, monkeypatch):
    folder, random = Folder.open(str(tmp_path), limit=3 * LIMIT), np.random.default_rng(0)
    folder.create()
    start = lambda seed: subprocess.Popen(
        [sys.executable, "-c", WORKER, tmp_path, str(seed)], cwd=ROOT, stdin=-1, stdout=-1
    )
    everyone, fullest = list(map(start, range(12))), 0  # all now, since starting beside busy ones is slow

    def let_go(worker):
        os.write(worker.stdin.fileno(), b"\n")
        return worker

    try:
        assert all(each.stdout.readline() for each in everyone)
        workers = list(map(let_go, everyone[:4]))
        for turn in range(8):
            until = time.monotonic() + random.uniform(0.1, 0.3)
            while time.monotonic() < until:
                with folder.catalog.locked(), suppress(FileNotFoundError):
                    fullest = max(fullest, sum(path.stat().st_size for path in tmp_path.glob("chunks/*/*")))
                time.sleep(0.01)
            with workers[turn % 4] as victim:
                assert victim.poll() is None
                victim.kill()
            workers[turn % 4] = let_go(everyone[4 + turn])
    finally:
        for each in everyone:
            with each:
                each.kill()
    assert LIMIT < fullest <= 3 * LIMIT and not any(upkeep.verify(folder))
    monkeypatch.setattr(upkeep, "ABANDONED_SECONDS", 0)
    upkeep.collect_garbage(folder, unlisted=False)
    assert sorted(tmp_path.glob("chunks/*/*")) == chunk_files(tmp_path) != []
