"""The hooks that a reuse method is made of, beside its selector. Nothing here imports jax; a user's hooks may."""

from jblend.hooks.contents import Hook as Hook
from jblend.hooks.encoder import Encoder as Encoder
from jblend.hooks.encoder import EncoderInput as EncoderInput
from jblend.hooks.encoder import Preamble as Preamble
from jblend.hooks.method import AnyMethod as AnyMethod
from jblend.hooks.method import Method as Method
from jblend.hooks.transform import Place as Place
from jblend.hooks.transform import Transform as Transform
