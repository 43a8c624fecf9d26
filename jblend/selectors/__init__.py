"""The rules that choose which chunk tokens are recomputed."""

from jblend.selectors.base import Evidence, Needs, Selector
from jblend.selectors.full_prefill import FullPrefill
from jblend.selectors.prophetkv import ProphetKV
from jblend.selectors.qcfuse import QCFuse

__all__ = ["Evidence", "FullPrefill", "Needs", "ProphetKV", "QCFuse", "Selector"]
