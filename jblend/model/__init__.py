"""The model as pytrees and free functions: weights, checkpoints, RoPE, the paged KV pool and the forward pass."""
