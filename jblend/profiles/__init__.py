"""Each known model's critical layers, in the JSON files beside this one."""

from pathlib import Path

from jblend.config import ModelConfig, read_json


def critical_layers(config: ModelConfig) -> tuple[int, ...]:
    """Those of the profile that matches the config, whatever the model is called; without one, all layers."""
    found = vars(config) | {"rope_theta": config.rope.theta, "rope_type": config.rope.kind}
    for path in sorted(Path(__file__).parent.glob("*.json")):
        profile = read_json(path)
        if all(found[name] == value for name, value in profile["matches"].items()):
            return tuple(profile["critical_layers"])
    return tuple(range(config.layers))
