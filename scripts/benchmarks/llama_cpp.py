"""Write a Llama checkpoint as GGUF, and time llama.cpp's server on it by the server's own clock."""

import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np

from jblend.errors import JblendError
from jblend.host import hub
from jblend.host.files import read_json
from jblend.model.checkpoint import Checkpoint

GGUF_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}


class Complete(Protocol):
    """Asks the running server for `count` greedy tokens after `ids`."""

    def __call__(self, ids: Sequence[int], count: int, reuse: bool = False) -> dict[str, Any]:
        """Return its reply, which has `tokens` and `timings`. With `reuse`, it may reuse the last prompt's KV."""


@contextmanager
def running(
    program: str, checkpoint: Checkpoint, dtype: str, threads: int, context: int, flash: bool = True
) -> Iterator[Complete]:
    """Run llama.cpp's server on loopback for the length of the block, and yield a function that calls it.

    The KV is float32 beside float32 weights, and otherwise float16, llama.cpp's default.
    On a CPU it prefills fastest with `flash` attention, and decodes fastest without.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:  # to find a free port
        port = listener.getsockname()[1]

    def call(path: str, body: Any = None) -> Any:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def complete(ids: Sequence[int], count: int, reuse: bool = False) -> dict[str, Any]:
        greedy = {"temperature": 0, "ignore_eos": True, "cache_prompt": reuse, "return_tokens": True}
        reply = call("/completion", {"prompt": list(ids), "n_predict": count} | greedy)
        if "error" in reply:
            raise JblendError(f"llama.cpp failed: {reply['error']}")
        return reply

    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        path = Path(folder, "model.gguf")
        write_gguf(checkpoint, dtype, path)
        kv = "f32" if dtype == "float32" else "f16"
        options = f"-fa {flash:d} --no-op-offload -dev none -t {threads} -c {context} -np 1 -ctk {kv} -ctv {kv} -cram 0"
        command = [program, "-m", str(path), "--host", "127.0.0.1", "--port", str(port), *options.split()]
        with log.open("w") as stream, subprocess.Popen(command, stdout=stream, stderr=stream) as process:
            try:
                while not _is_healthy(call):
                    if process.poll() is not None:
                        raise JblendError(f"llama.cpp did not start: {log.read_text(errors='replace')[-500:]}")
                    time.sleep(0.1)
                yield complete
            finally:
                process.kill()


def write_gguf(checkpoint: Checkpoint, dtype: str, path: Path) -> None:
    """Convert a checkpoint to llama.cpp's format, with its matrices in `dtype` and its vectors in float32."""
    import gguf

    config = checkpoint.config
    tokenizer = read_json(checkpoint.folder / "tokenizer.json")["model"]
    has_window = any(window.size for window in config.windows)
    has_extras = config.qk_norm or config.attention_bias or config.mlp_bias or has_window
    if has_extras or config.rope.kind != "default" or tokenizer["type"] != "BPE" or tokenizer.get("byte_fallback"):
        raise JblendError("only a plain Llama with a byte-level tokenizer, such as SmolLM2, is written as GGUF")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.intermediate)
    writer.add_block_count(config.layers)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope.theta)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)

    texts = {id: text for text, id in tokenizer["vocab"].items()}  # prompts go as ids, so only replies need these
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([texts.get(id, f"[{id}]") for id in range(config.vocabulary)])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["merges"]])
    writer.add_eos_token_id(min(checkpoint.eos))

    gguf_type = gguf.GGMLQuantizationType[GGUF_TYPES[dtype]]
    gguf_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.layers)
    for shard in sorted(checkpoint.folder.glob("model*.safetensors")):
        with hub.opened(shard) as file:
            for name in sorted(file.keys()):
                tensor = hub.tensor(file, name)[0].astype(np.float32)
                gguf_name = gguf_names.get_name(name, (".weight",))
                if name.endswith(("q_proj.weight", "k_proj.weight")):  # its RoPE pairs neighbouring dimensions
                    tensor = tensor.reshape(-1, 2, config.head_dim // 2, config.hidden).swapaxes(1, 2)
                    tensor = tensor.reshape(-1, config.hidden)
                if tensor.ndim == 1:
                    writer.add_tensor(gguf_name, tensor)
                else:
                    writer.add_tensor(gguf_name, gguf.quantize(tensor, gguf_type), raw_dtype=gguf_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _is_healthy(call: Callable[[str], Any]) -> bool:
    with suppress(ConnectionError):
        return bool(call("/health").get("status") == "ok")
    return False
