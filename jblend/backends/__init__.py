"""Carry out the scheduler's plans on the device. This package owns the bytes, the padding and the executables.

A token's way through it: `DeviceBackend.run` (device.py) takes a plan. `StepRunner.launch` (steps.py) pads its rows to
a bucket and calls the compiled `programs.step`, which runs `forward` (model/forward.py) and so the attention kernel.
"""
