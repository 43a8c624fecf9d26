"""Fields that clients send and that this server has no use for: those it ignores, and those it accepts when idle."""

from collections.abc import Mapping
from typing import Any

# By a field's name, the values that ask for nothing. Those are accepted, and any other gets a 400.
NoOpValues = Mapping[str, tuple[Any, ...]]

# These cannot change an answer, whatever their value.
IGNORED_FIELDS = {
    # OpenAI's. A `prediction` only makes an answer faster.
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "prompt_cache_options", "prediction", "parallel_tool_calls",
    # vLLM's, llama.cpp's and Ollama's, and the ids that chat front ends pass on.
    "request_id", "session_id", "chat_id", "priority", "cache_prompt", "keep_alive",
}  # fmt: skip

UNSUPPORTED_FIELDS: NoOpValues = {
    # OpenAI's. A body that has a field of the same name, as a chat has `tools`, does support it.
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "tool_calls": ([],),
    "annotations": ([],),
    # vLLM's, at their defaults, which some of its clients spell out.
    "echo": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "min_tokens": (0,),
    "bad_words": ([],),
    "include_stop_str_in_output": (False,),
    "include_reasoning": (True,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "chat_template_kwargs": ({},),
}

# A message may have any other key, since clients replay all that they have kept of it. These would be lost content.
UNSUPPORTED_MESSAGE_FIELDS: NoOpValues = {
    "audio": (),
    "function_call": (),
    "images": ([],),
    "documents": ([],),
    "tools": ([],),
}
