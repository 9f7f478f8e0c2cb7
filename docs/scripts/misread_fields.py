"""FMS 1.13.1, with which both Spyre plugins build their models, misreads these configurations.

The argument is the entry's id. The script makes a small model of that kind, and compares FMS with
transformers.

- `llama-head-dim-dropped`: The weights do not load if `head_dim` is not the width over the heads.
- `granite-head-dim-misread`: They load, and the rows of q and k are reordered for heads of another
  size.
- `qwen3-fields-dropped`: The biases are left out. The MLP is rounded up as in the next entry.
- `mlp-rounded-up`: The weights do not load unless `intermediate_size` is a multiple of 256.
- `shared-mlp-size-dropped`: The weights do not load unless the two sizes of the MLP agree.
- `bigcode-fields-dropped`: The activation is always GELU, and the scores are always scaled.
- `llava-fields-dropped`: Reordering the rows of q and k fails on a bias.
"""

import sys
import tempfile

import torch
import transformers
from fms.models import get_model

SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 256, "num_hidden_layers": 1, "initializer_range": 0.2}
DENSE = {"layer_types": ["attention"], "num_local_experts": 0, "position_embedding_type": "rope"}
TOWER = {"model_type": "siglip_vision_model", "hidden_size": 48, "num_hidden_layers": 1}
BIASED = SIZES | {"attention_bias": True, "head_dim": 32}
model_type, fields = {
    "llama-head-dim-dropped": ("llama", SIZES | {"head_dim": 64}),
    "granite-head-dim-misread": ("granite", SIZES | {"head_dim": 64}),
    "qwen3-fields-dropped": ("qwen3", BIASED | {"rope_theta": 1e6}),
    "mlp-rounded-up": ("mistral", SIZES | {"intermediate_size": 192}),
    "shared-mlp-size-dropped": (
        "granitemoehybrid",
        SIZES | DENSE | {"mamba_n_heads": 8, "vocab_size": 100352},
    ),
    "bigcode-fields-dropped": (
        "gpt_bigcode",
        SIZES | {"n_inner": 256, "scale_attn_weights": False},
    ),
    "llava-fields-dropped": (
        "llava_next",
        {"text_config": BIASED | {"model_type": "granite"}, "vision_config": TOWER},
    ),
}[sys.argv[1]]

config = transformers.AutoConfig.for_model(model_type, **fields)
has_images = model_type == "llava_next"
loader = (
    transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
)
model, ids = loader.from_config(config).eval().requires_grad_(False), torch.arange(5, 25)[None]
for name, tensor in model.named_parameters():
    if name.endswith("bias"):
        tensor.normal_()
with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    built = get_model("hf_pretrained", model_path=folder, data_type=torch.float32).eval()
error = (getattr(built, "language_model", built)(ids) - model(input_ids=ids).logits).abs().max()
assert error < 1e-3, error
