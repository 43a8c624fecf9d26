"""Published methods that change or learn the KV, each in one file and on the public hooks. This loads jax."""

from jblend.methods.ape import APE

__all__ = ["APE"]
