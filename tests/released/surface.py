"""Describe what a program can be written against. It uses public names alone, so that it runs on any release."""

import dataclasses
import importlib
import inspect
import json
import re

import typer

from jblend import Engine, JblendError, Prompt, Sampling
from jblend.cli.main import app
from jblend.evaluation import evaluate

MODULES = ("jblend", "jblend.selectors", "jblend.ops", "jblend.evaluation")


def parameters(function):
    """Each parameter's kind, and its default as text, or None if it is required."""
    return {
        name: [each.kind.name, None if each.default is each.empty else repr(each.default)]
        for name, each in inspect.signature(function).parameters.items()
    }


def members(kind):
    """A class's public fields and properties (as None), and its methods' parameters."""
    found = dict.fromkeys(each.name for each in dataclasses.fields(kind)) if dataclasses.is_dataclass(kind) else {}
    for name, member in inspect.getmembers(kind):
        found[name] = parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else None
    return {name: each for name, each in found.items() if not name.startswith("_")}


def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, entry = getattr(module, name), {}
            if inspect.isclass(thing) and not issubclass(thing, Exception):
                entry["members"] = members(thing)
            if callable(thing) and thing not in (Engine, JblendError):  # nobody calls those with arguments of their own
                entry["parameters"] = parameters(thing)
            found[f"{module.__name__}.{name}"] = entry
    return found


def results(engine, folder):
    """The members of the objects that an engine hands back."""
    prompt = Prompt(documents=["The ferry leaves."], question="When?")
    handle = engine.submit(prompt, Sampling(1))
    (done,) = engine.run()
    objects = {"handle": handle, "answer": done.answers[0], "usage": done.usage, "blend": done.blend}
    objects |= {"stats": engine.stats, "trace": engine.trace, "tokens": engine.tokenize(prompt)}
    (folder / "ferry.txt").write_text("The ferry leaves.")
    objects["indexed"] = engine.index(folder / "ferry.txt")
    return {name: members(type(each)) for name, each in objects.items()}


def commands(command=None, path="jblend"):
    """For each command, its flags and its arguments in their order, with their defaults."""
    command = command or typer.main.get_command(app)
    found = {path: {"flags": {}, "arguments": []}}
    for each in command.params:
        default = "required" if each.required else json.loads(json.dumps(each.default, default=str))
        if each.param_type_name == "argument":
            found[path]["arguments"].append([each.nargs, default])
        else:
            found[path]["flags"] |= dict.fromkeys([*each.opts, *each.secondary_opts], default)
    for name, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{path} {name}")
    return found


def choices(message):
    """The names that a refusal of the unknown name "zzz" offers."""
    found = re.search(r"zzz.*the choices are ([\w, ]+)", str(message))
    assert found, message
    return sorted(found[1].split(", "))


def refusal(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except JblendError as error:
        return error


def fields(engine, run, folder, model):
    """The settings, and the fields of each file that users write. `run` runs a command and returns its message."""

    def of_file(table, *command):
        (path := folder / "table.json").write_text(json.dumps(table))
        return run(*command, path)

    unknown, sweep = {"zzz": 1}, {"models": [str(model)], "tasks": [{"generator": "needles"}]}
    simulation = {"model": str(model), "machine": unknown, "traffic": {}, "rates": [1]}
    refusals = {
        "settings": refusal(Engine.from_pretrained, model, **unknown),
        "index": refusal(engine.index, [], **unknown),
        "sweep": refusal(evaluate, sweep | unknown),
        "task": refusal(evaluate, sweep | {"tasks": [unknown]}),
        "server": of_file(unknown, "serve", model, "--config"),
        "simulation": of_file(simulation | unknown, "simulate"),
        "traffic": of_file(simulation | {"traffic": unknown}, "simulate"),
        "machine": of_file(simulation, "simulate"),
        "selectors": run("generate", "--selector", "zzz", "none.jsonl"),
    }
    return {name: choices(message) for name, message in refusals.items()}


def routes(openapi, metrics):
    """Each route with the fields of its body, and the names of the metrics."""
    found = {"metrics": sorted({name.partition("{")[0] for name in metrics if "http_responses" not in name})}
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
            body = openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"] if schema else {}
            found[f"{method.upper()} {path}"] = sorted(body)
    return found
