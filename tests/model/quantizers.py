"""Write quantized checkpoints with the libraries that define them, and have those libraries dequantize them again."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers.quantizers_utils import should_convert_module

SHAPE = {
    "vocab_size": 264, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 320, "initializer_range": 0.1,
    "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip


def random_peer(model_type="llama", **config):
    """Its weights vary in size from row to row and column to column, so that a misplaced scale shows."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | config)).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight *= (torch.rand(*weight.shape[:-1], 1) + 0.5) * (torch.rand(weight.shape[-1]) + 0.5)
    return model.eval()


def save_fp8(folder, model, **options):
    """Quantize as transformers does, and return its model of the dequantized weights, which is in `folder / "wide"`."""
    config = FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=config)
    model.save_pretrained(folder)
    model.config.save_pretrained(folder / "wide")
    stored, wide = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        is_converted = ".layers." in name and not name.endswith(
            (".gate.weight", "router.layer.weight", "router.weight")
        )
        is_converted &= should_convert_module(name.removesuffix(".weight"), config.modules_to_not_convert)
        tensors = Fp8Quantize(quantizer).convert({name: [tensor]}) if is_converted else {name: tensor}
        stored |= tensors
        wide[name] = (
            Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32) if len(tensors) > 1 else tensor
        )
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(wide, folder / "wide/model.safetensors", {"format": "pt"})
    raw = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(raw | {"quantization_config": config.to_dict()}))
    return AutoModelForCausalLM.from_pretrained(folder / "wide")


def save_compressed(folder, model, *groups, ignore=("lm_head",), format=None):
    """Quantize with compressed-tensors, and return the model that it decompresses. `groups` are its schemes."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    config_groups = {f"group_{index}": {"targets": ["Linear"]} | group for index, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=config_groups, ignore=list(ignore)))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    plain = AutoModelForCausalLM.from_config(model.config)  # which leaves the activations unquantized
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    return plain.eval()


def _calibrate(module):
    """Set scales and zero points from the least and the largest weight that shares them, as llm-compressor does."""
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = module.quantization_scheme.weights
    outputs, inputs = module.weight.shape
    block = arguments.block_structure or (
        outputs if arguments.strategy == "tensor" else 1,
        arguments.group_size or inputs,
    )
    largest = lambda weight: torch.nn.functional.max_pool2d(weight[None], block, ceil_mode=True)[0]
    scales, zeros = calculate_qparams(-largest(-module.weight), largest(module.weight), arguments)
    module.weight_scale.data = scales.reshape(module.weight_scale.shape)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zeros.reshape(module.weight_zero_point.shape)
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(1)
