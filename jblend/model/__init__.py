"""The model as pytrees and free functions: weights, checkpoints, RoPE, the pool and the layer body."""
