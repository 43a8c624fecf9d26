"""The processes that tests start run without torch: users need none, and transformers is slow to import it."""

from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *given, **more: None if name == "torch" else find_spec(name, *given, **more)
