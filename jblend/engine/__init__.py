"""The engine: the one door to the scheduler and the back ends.

The server, the commands, sweeps, calibration, the simulator and the diagnostics import only the names below.
Users get those that `jblend` exports.
"""

from jblend.engine.corpus import IndexedChunks
from jblend.engine.engine import Engine
from jblend.engine.feeding import in_order
from jblend.engine.handle import Handle, PartialAnswer, TokenLogprobs, raise_first_error
from jblend.engine.input_processor import InputProcessor
from jblend.engine.inspection import Inspection, Inspector
from jblend.engine.registry import DocumentInfo, DocumentPage, DocumentRegistry
from jblend.engine.startup import EngineInfo
from jblend.scheduler.stats import Stats

__all__ = [
    "DocumentInfo",
    "DocumentPage",
    "DocumentRegistry",
    "Engine",
    "EngineInfo",
    "Handle",
    "IndexedChunks",
    "InputProcessor",
    "Inspection",
    "Inspector",
    "PartialAnswer",
    "Stats",
    "TokenLogprobs",
    "in_order",
    "raise_first_error",
]
