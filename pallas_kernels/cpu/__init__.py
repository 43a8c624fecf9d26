"""Native CPU kernels, in C++ behind `jax.ffi`. They are optional: an install without a compiler lacks the library."""
