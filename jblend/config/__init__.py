"""Settings, the model's config, and the sizes that follow from them. Nothing here imports jax."""
