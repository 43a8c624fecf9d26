"""Read the server's sampling defaults from a generation_config.json."""

from pathlib import Path
from typing import Any

from pydantic import Field

from jblend.config.settings import Settings
from jblend.host.files import read_json
from jblend.host.schema import Schema

FILE_NAME = "generation_config.json"
MODELS_OWN = "auto"


class GenerationConfig(Schema):
    """What a server takes from a generation_config.json. None leaves OpenAI's default."""

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    do_sample: bool | None = None
    max_new_tokens: int | None = Field(default=None, ge=1)

    def sampling_defaults(self) -> dict[str, Any]:
        """Return the values for the fields that a request leaves out, by their names in its body."""
        defaults = self.model_dump(exclude_none=True, exclude={"do_sample", "max_new_tokens"})
        if self.do_sample is False:
            defaults["temperature"] = 0.0
        return defaults


def read_generation_config(location: str | None, model: str, settings: Settings) -> GenerationConfig:
    """Read the file at `location`, or in that folder. "auto" is the model's own, which it need not have."""
    if location is None:
        return GenerationConfig()
    if location == MODELS_OWN:
        from jblend.model.checkpoint import Checkpoint  # this loads jax

        path = Checkpoint.open(model, settings.max_model_len, settings.revision).folder
    else:
        path = Path(location).expanduser()
    if path.is_dir():
        path /= FILE_NAME
    table = read_json(path, optional=location == MODELS_OWN)
    return GenerationConfig.parse(path, {name: table.get(name) for name in GenerationConfig.model_fields})
