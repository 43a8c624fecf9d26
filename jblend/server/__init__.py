"""An OpenAI-compatible HTTP server over one engine. It needs the `server` extra.

`launcher` starts it. A request passes through `middleware`, `routes`, `preprocessor`, `async_engine` and `responses`.
The preprocessor reads bodies through `chat`, `completion`, `request_documents` and `sampling`.
"""
