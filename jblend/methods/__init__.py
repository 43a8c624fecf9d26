"""Published methods that change or learn the KV, each in one file and on the public hooks. This loads jax."""

from jblend.methods.ape import APE
from jblend.methods.files import load, save
from jblend.methods.kvpacket import KVPacket
from jblend.methods.sempic import SemPIC

__all__ = ["APE", "KVPacket", "SemPIC", "load", "save"]
