"""A program written against a released name, argument, setting, flag or field keeps working.

v1/surface.json describes release 03cfd6c. Later code may add to it, and may take nothing away.
Its routes are checked in tests/server/test_released_routes.py.
"""

import inspect
import json
from dataclasses import asdict
from pathlib import Path

import pytest

from jblend import Engine
from jblend.config.settings import Settings
from tests.released import surface

RELEASED = json.loads((Path(__file__).parent / "v1/surface.json").read_text())
SETTINGS = {
    "dtype": None, "attention": "auto", "preamble": None, "profile": None, "window": None, "sinks": None,
    "tensor_parallel": 1, "max_adapters": 0, "max_adapter_rank": 16, "pages": None, "page_size": None,
    "max_sequences": None, "max_batched_tokens": None, "chunk_cache_bytes": None, "host_cache_bytes": 0, "store": None,
    "store_bytes": None, "store_dtype": None, "store_deadline": None, "policy": "decode_first", "prefix_cache": True,
    "trace": 0, "random_weights": False, "compilation_cache": True,
}  # fmt: skip


def assert_takes_the_same_calls(now, released):
    def named(parameters):
        """`**keywords` has no name for a caller."""
        return {
            "**" if kind == "VAR_KEYWORD" else name: [kind, default] for name, (kind, default) in parameters.items()
        }

    now, released = named(now), named(released)
    positional = lambda parameters: [name for name, (kind, _) in parameters.items() if "POSITIONAL" in kind]
    assert {name: now.get(name) for name in released} == released
    assert positional(now)[: len(positional(released))] == positional(released)
    assert [name for name in now.keys() - released.keys() if now[name][1] is None and name != "**"] == []


def assert_has_the_same_members(now, released):
    assert released.keys() - now.keys() == set()
    for name, parameters in released.items():
        assert (now[name] is None) == (parameters is None), name
        assert_takes_the_same_calls(now[name] or {}, parameters or {})


@pytest.fixture(scope="module")
def with_a_store(new_engine, tmp_path_factory):
    return new_engine(store=tmp_path_factory.mktemp("store"))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_released_name_keeps_its_arguments_and_members(name):
    now, released = surface.names()[name], RELEASED["names"][name]
    assert_takes_the_same_calls(now.get("parameters", {}), released.get("parameters", {}))
    assert_has_the_same_members(now.get("members", {}), released.get("members", {}))


def test_what_an_engine_returns_keeps_its_members(with_a_store, tmp_path):
    now = surface.results(with_a_store, tmp_path)
    for name, released in RELEASED["results"].items():
        assert_has_the_same_members(now[name], released)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_keeps_its_arguments_flags_and_defaults(command):
    now, released = surface.commands()[command], RELEASED["commands"][command]
    assert now["arguments"] == released["arguments"]
    assert {flag: now["flags"].get(flag, "gone") for flag in released["flags"]} == released["flags"]
    assert [flag for flag in now["flags"].keys() - released["flags"].keys() if now["flags"][flag] == "required"] == []


def test_the_settings_and_the_files_keep_their_fields(with_a_store, jblend, tmp_path, folder):
    now = surface.fields(with_a_store, lambda *words: jblend(*words)[0], tmp_path, folder)
    gone = {name: set(released) - set(now[name]) for name, released in RELEASED["fields"].items()}
    assert not any(gone.values()), gone


def test_every_setting_is_a_typed_keyword_with_its_released_default():
    parameters = inspect.signature(Engine.from_pretrained).parameters.values()
    keywords = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    assert keywords == asdict(Settings())
    assert sorted(SETTINGS) == RELEASED["fields"]["settings"] and SETTINGS.items() <= keywords.items()


@pytest.mark.parametrize("name", surface.names())
def test_a_public_name_has_a_docstring_of_its_own(name):
    module, _, attribute = name.rpartition(".")
    thing = getattr(__import__(module, fromlist=[attribute]), attribute)
    assert thing.__doc__ and not thing.__doc__.startswith(f"{attribute}(")  # which is a dataclass's stand-in
    if inspect.isclass(thing):
        methods = [each for name, each in inspect.getmembers(thing, inspect.isfunction) if not name.startswith("_")]
        assert [each.__name__ for each in methods if not inspect.getdoc(each)] == []
