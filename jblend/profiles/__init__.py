"""A model's critical layers, and what `jblend calibrate` learned. The shipped profiles lie beside this file."""

from jblend.profiles.adapter import EncodingAdapter as EncodingAdapter
from jblend.profiles.files import earlier_shipped_profile as earlier_shipped_profile
from jblend.profiles.files import load_profile as load_profile
from jblend.profiles.files import save_profile as save_profile
from jblend.profiles.files import shipped_profile as shipped_profile
from jblend.profiles.profile import ENDING_TOKENS as ENDING_TOKENS
from jblend.profiles.profile import KVMap as KVMap
from jblend.profiles.profile import Learned as Learned
from jblend.profiles.profile import Profile as Profile
from jblend.profiles.profile import even_heads as even_heads
from jblend.profiles.profile import preamble_hash as preamble_hash
