"""Every weight that the kit generates is drawn and saved here.

A model describes its weights as a mapping from each tensor's name to a `Normal` or a `Uniform`.
`draw` and `draw_by_name` turn that description into float32 arrays. They use numpy's `RandomState`,
whose stream numpy never changes, so a description gives the same bytes in every installation.

Stored test runs hold the hashes of the models that the kit generates. A change here must therefore
leave the values of every existing description as they are.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

FILE = "model.safetensors"
STD = 0.14
"""The default standard deviation is seven times transformers' `initializer_range`, so that one
wrong position moves logprobs by whole units."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Normal:
    """The tensor's values are normally distributed."""

    shape: Shape
    _: KW_ONLY
    mean: float = 0.0
    std: float = STD
    scale: float = 1.0
    """Each value is multiplied by this after it is drawn."""
    step: float | None = None
    """If this is set, each value is rounded to a multiple of it."""

    def sample(self, random: Any) -> Any:
        values = (self.mean + self.std * random.standard_normal(self.shape)) * self.scale
        return (values / self.step).round() * self.step if self.step else values


@dataclass(frozen=True)
class Uniform:
    """The tensor's values are uniformly distributed between `low` and `high`."""

    shape: Shape
    _: KW_ONLY
    low: float
    high: float
    stored_as_log: bool = False
    """If this is true, the tensor holds the logarithms of the values, as Mamba's `A_log` does."""
    skip: int = 0
    """This many normal values are drawn and discarded first, to keep an existing model's hash."""

    def sample(self, random: Any) -> Any:
        import numpy as np

        random.standard_normal(self.skip)
        values = random.uniform(self.low, self.high, self.shape)
        return np.log(values) if self.stored_as_log else values


Description = Mapping[str, Normal | Uniform]


def draw(description: Description, seed: int | str) -> dict[str, Any]:
    """Draw all tensors from one random stream, so that their values depend on their order."""
    import numpy as np

    random = np.random.RandomState(zlib.crc32(seed.encode()) if isinstance(seed, str) else seed)
    return {name: np.asarray(tensor.sample(random), "<f4") for name, tensor in description.items()}


def draw_by_name(description: Description, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Draw each tensor from its own random stream, whose seed is `prefix` and the tensor's name.

    The tensors are yielded one at a time, so a large model need not be held in float32.
    """
    for name, tensor in description.items():
        yield from draw({name: tensor}, prefix + name).items()


def save(tensors: dict[str, Any], path: Path) -> None:
    """Write numpy arrays, or torch tensors, as a safetensors file that transformers accepts."""
    import numpy as np

    metadata = {"format": "pt"}
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        from safetensors.numpy import save as serialize

        path.write_bytes(serialize(tensors, metadata=metadata))
    else:
        from safetensors.torch import save_file

        save_file(tensors, path, metadata=metadata)


def llama_shapes(
    config: Mapping[str, Any], layer_order: Iterable[str], lm_head: bool
) -> dict[str, Shape]:
    """Return the shape of the weight of each module of a Llama, by the module's name.

    `layer_order` lists the last part of the name of each module in a layer, such as `q_proj`.
    """
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv_size = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    in_a_layer: dict[str, Shape] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_size, hidden),
        "self_attn.v_proj": (kv_size, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    full_names = {name.rpartition(".")[2]: name for name in in_a_layer}
    ordered = [full_names[name] for name in layer_order]
    shapes: dict[str, Shape] = {"model.embed_tokens": (config["vocab_size"], hidden)}
    shapes["model.norm"] = (hidden,)
    if lm_head:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": in_a_layer[name] for name in ordered}
    return shapes
