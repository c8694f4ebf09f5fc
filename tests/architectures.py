"""Builds any architecture of transformers from a small config, and compares it with its conversion.

`python tests/architectures.py [model types]` runs the named ones, or all of them.
"""

import copy
import inspect
import sys
import warnings
from contextlib import suppress

import torch
import transformers
from reference import MODEL_TOLERANCE, compute_relative_error
from tiny_models import convert_with_reference
from transformers.models.auto import modeling_auto

_MAX_PARAMETER_COUNT = 40_000_000
_MIN_OUTPUT_NORM = 1e-15  # A random model's outputs can underflow, and then have no precision.
_LAYER_COUNT = 4  # Hybrid models and mixtures start their other kind of layer by the fourth.


def _map_names_to_sizes(names_by_size):
    return {name: size for size, names in names_by_size.items() for name in names.split()}


_DEPTHS = _map_names_to_sizes(
    {
        _LAYER_COUNT: "num_hidden_layers n_layer n_layers num_layers depth encoder_layers "
        "decoder_layers num_encoder_layers num_decoder_layers"
    }
)
_COUNTS = _map_names_to_sizes(
    {
        300: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
        "decoder_vocab_size entity_vocab_size",
        96: "intermediate_size d_ff ffn_dim n_inner d_inner encoder_ffn_dim decoder_ffn_dim dff "
        "mlp_dim moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size "
        "intermediate_size_mlp shared_intermediate_size dense_intermediate_size "
        "expert_ffn_hidden_size",
        4: "num_experts num_local_experts n_routed_experts moe_num_experts",
        2: "num_experts_per_tok moe_topk moe_k",
        1: "n_group topk_group n_shared_experts",
    }
)
_WIDTH_NAMES = (
    "hidden_size d_model n_embd embed_dim hidden_dim dim emb_dim embedding_size embedding_dim "
    "word_embed_proj_dim projection_dim projection_size encoder_hidden_size attention_hidden_size "
    "d_embed out_hidden_size mm_hidden_size pooler_hidden_size output_hidden_size true_hidden_size "
    "intra_bottleneck_size cross_attention_hidden_size text_hidden_size audio_hidden_size lru_width"
)
_HEAD_COUNTS = _map_names_to_sizes(
    {
        2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
        "encoder_attention_heads decoder_attention_heads linear_num_key_heads "
        "linear_num_value_heads"
    }
)
_NARROW = _map_names_to_sizes(
    {
        64: f"{_WIDTH_NAMES} qk_head_dim mamba_d_head",
        32: "head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank v_head_dim global_head_dim "
        "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input qk_rope_head_dim "
        "qk_nope_head_dim",
        16: "rotary_dim",
        2: "mamba_n_heads",
    }
)
_WIDE = _map_names_to_sizes({256: _WIDTH_NAMES, 4: "mamba_n_heads"})
# Tried in order: settings depend on each other, so the smallest sizes do not fit every config.
_SIZE_TABLES = (
    _DEPTHS | _COUNTS | _HEAD_COUNTS | _NARROW,
    _COUNTS | _HEAD_COUNTS | _NARROW,
    _DEPTHS | _COUNTS | _HEAD_COUNTS | _WIDE,
    _DEPTHS | _COUNTS,
    {},
)
_DERIVED_NAMES = ("out_features", "out_indices", "stage_names", "per_layer_config")
_REQUIRED_NAMES = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "vocab_size")
# In order of preference: a class with a head has more layers.
_MAPPINGS = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


def list_model_types():
    return sorted({model_type for mapping in _MAPPINGS for model_type in mapping})


def _shrink_settings(settings, sizes):
    layer_counts = [settings.get(name) for name in _DEPTHS.keys() & sizes.keys()]
    result = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            value = _shrink_settings(value, sizes)
        elif isinstance(value, list) and len(value) in layer_counts:
            value = value[:_LAYER_COUNT]
        elif type(value) is int and str(name).endswith(("token_id", "token_index")):
            value = value if value < 200 else 200 + value % 100
        elif type(value) is int:
            value = min(value, sizes.get(name, value))
        elif value is None and name in _REQUIRED_NAMES:
            value = sizes.get(name)
        if name not in _DERIVED_NAMES:
            result[name] = False if name == "use_cache" else value
    return result


def _list_inputs(model):
    """Returns candidates for the keyword arguments of `model.forward`."""
    config = getattr(model.config, "vision_config", None) or model.config
    size = getattr(config, "image_size", None) or 64
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    token_ids, channel_count = torch.randint(3, 30, (1, 8)), getattr(config, "num_channels", 3)
    text, image = {"input_ids": token_ids}, {"pixel_values": torch.randn(1, channel_count, *size)}
    frame_count = getattr(config, "num_frames", 2)
    video = torch.randn(1, frame_count, channel_count, *size)
    bin_count = getattr(config, "num_mel_bins", 80)
    candidates = [
        text | image,
        text,
        image,
        {"pixel_values": video},
        {"pixel_values_videos": video},
        {"input_values": torch.randn(1, 2000)},
        {"input_values": torch.randn(1, 1, 2000)},
        *({"input_features": torch.randn(1, 64, width)} for width in (bin_count, 160)),
        {"input_features": torch.randn(1, bin_count, 3000)},
        text | {"bbox": torch.zeros(1, 8, 4, dtype=torch.int64)},
        {"past_values": torch.randn(1, getattr(config, "context_length", 32), 1)},
    ]
    names = inspect.signature(model.forward).parameters.keys()
    decoder = {"decoder_input_ids": token_ids} if "decoder_input_ids" in names else {}
    return [inputs | decoder for inputs in candidates if inputs.keys() <= names]


@torch.no_grad()
def compute_outputs(model, inputs):
    torch.manual_seed(0)  # Some models mask or route at random.
    outputs = model(**copy.deepcopy(inputs))
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    outputs = outputs.values() if isinstance(outputs, dict) else outputs
    tensors = [x for x in outputs if torch.is_tensor(x) and x.is_floating_point()]
    return torch.cat([x.flatten().nan_to_num(0, 0, 0).clamp(-1e6, 1e6) for x in tensors])


def _create_small_model(model_class, sizes):
    config_class = model_class.config_class
    config = config_class.from_dict(_shrink_settings(config_class().to_dict(), sizes))
    with torch.device("meta"):
        parameter_count = model_class(copy.deepcopy(config)).num_parameters()
    if parameter_count > _MAX_PARAMETER_COUNT:
        raise ValueError(f"the config has parameter_count={parameter_count}")
    torch.manual_seed(0)
    return model_class(config).float().eval()


def build_model(model_type):
    """Returns a small dense model and inputs that it accepts, or None."""
    class_name = next(mapping[model_type] for mapping in _MAPPINGS if model_type in mapping)
    for sizes in _SIZE_TABLES:
        with suppress(Exception):
            name = class_name if isinstance(class_name, str) else class_name[0]
            model = _create_small_model(getattr(transformers, name), sizes)
            for inputs in _list_inputs(model):
                with suppress(Exception):
                    # On a copy, since a forward may rewrite the weights.
                    if compute_outputs(copy.deepcopy(model), inputs).norm() > _MIN_OUTPUT_NORM:
                        return model, inputs
    return None


def compute_conversion_error(model, inputs):
    """Converts `model`, and returns its relative error against its dequantized twin."""
    models = convert_with_reference(model, group_size=32, verbose=False)
    return compute_relative_error(*(compute_outputs(x, inputs) for x in models))


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for model_type in sys.argv[1:] or list_model_types():
        if (built := build_model(model_type)) is None:
            print(f"{model_type}: not built", flush=True)
            continue
        try:
            error = compute_conversion_error(*built)
        except Exception as exception:
            print(f"{model_type}: FAILED: {exception!r}", flush=True)
        else:
            status = "passed" if error < MODEL_TOLERANCE[torch.float32] else "FAILED"
            print(f"{model_type}: {status}: relative_error={error:.2g}", flush=True)


if __name__ == "__main__":
    main()
