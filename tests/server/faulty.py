"""`jblend`, with a device that misbehaves while certain files exist. Their folder is the first argument."""

import sys
import time
from pathlib import Path

from jblend.backends.device import DeviceBackend
from jblend.cli.main import main
from jblend.errors import EngineDeadError, JblendError

switches, run = Path(sys.argv.pop(1)), DeviceBackend.run


def faulty(self, plan):
    if (switches / "slow").exists():
        time.sleep(0.1)
    if (switches / "lost").exists():
        raise EngineDeadError("a buffer was lost")
    if (switches / "short").exists() and plan.builds:
        raise JblendError("the device is out of memory")
    return run(self, plan)


def warmup(self, wanted):
    while (switches / "cold").exists():
        time.sleep(0.01)


DeviceBackend.run, DeviceBackend.warmup = faulty, warmup
main()
