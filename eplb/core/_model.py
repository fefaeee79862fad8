"""The shape of an MoE model, read from its `config.json`. No weights are opened."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eplb.core._errors import FormatError

# Decoders of plain attention and gated MLPs. Others (linear attention, state spaces) would be counted wrongly.
ARCHITECTURES = (
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa",
    "gpt_oss", "granitemoe", "granitemoeshared", "kimi_k2", "minimax_m2", "mixtral", "olmoe", "phimoe", "qwen2_moe",
    "qwen3_moe",
)  # fmt: skip

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LARGEST_CONFIG = 16 << 20
_LARGEST_NUMBER = 1 << 24
_MOST_LAYERS = 4096


@dataclass(frozen=True)
class ModelShape:
    name: str
    architecture: str
    layers: int
    moe_layer_ids: tuple[int, ...]
    hidden_size: int
    vocab_size: int
    experts: int
    top_k: int
    expert_width: int
    heads: int
    kv_heads: int
    head_dim: int  # of a query or key, with its rotary part
    value_dim: int
    groups: int = 1
    top_groups: int = 1
    shared_width: int = 0  # all shared experts together
    dense_width: int = 0
    kv_rank: int = 0  # above 0 for latent attention (MLA)
    q_rank: int = 0
    rope_dim: int = 0
    window: int = 0
    window_layers: int = 0  # layers that attend to the last `window` tokens only
    index_heads: int = 0  # sparse attention: an indexer picks `index_top_k` tokens for each query
    index_dim: int = 0
    index_top_k: int = 0
    tied_embeddings: bool = False
    dtype_bits: int = 16
    weight_bits: int = 16  # of the experts, as the checkpoint stores them

    @property
    def moe_layers(self) -> int:
        return len(self.moe_layer_ids)

    @property
    def expert_parameters(self) -> int:
        return 3 * self.hidden_size * self.expert_width

    @property
    def expert_bytes(self) -> int:
        """One expert of one layer as the checkpoint stores it, without its scales."""
        return self.expert_parameters * self.weight_bits // 8

    @property
    def kv_width(self) -> int:
        """Values that one layer caches for one token."""
        if self.kv_rank:
            return self.kv_rank + self.rope_dim + self.index_dim
        return self.kv_heads * (self.head_dim + self.value_dim)

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers, in 16 bits."""
        return 2 * self.layers * self.kv_width

    def attention_parameters(self, tp: int = 1) -> int:
        """Of one layer on one of `tp` ranks. Latent projections, and KV heads past their count, are repeated."""
        hidden, heads = self.hidden_size, self.heads // tp
        output = heads * self.value_dim * hidden
        query = hidden * self.q_rank + (self.q_rank or hidden) * heads * self.head_dim
        if not self.kv_rank:
            return query + hidden * -(-self.kv_heads // tp) * (self.head_dim + self.value_dim) + output
        expand = self.kv_rank * heads * (self.head_dim - self.rope_dim + self.value_dim)
        indexer = self.q_rank * self.index_heads * self.index_dim + hidden * (self.index_dim + self.index_heads)
        return query + hidden * (self.kv_rank + self.rope_dim) + expand + indexer + output

    @property
    def parameters(self) -> int:
        """All matrices. Norms, biases and draft (MTP) layers are left out."""
        return self.active_parameters + self.moe_layers * (self.experts - self.top_k) * self.expert_parameters

    @property
    def active_parameters(self) -> int:
        hidden = self.hidden_size
        moe = self.top_k * self.expert_parameters + hidden * (3 * self.shared_width + self.experts)
        dense = 3 * hidden * self.dense_width
        embeddings = hidden * self.vocab_size * (1 if self.tied_embeddings else 2)
        mlps = self.moe_layers * moe + (self.layers - self.moe_layers) * dense
        return self.layers * self.attention_parameters() + mlps + embeddings


def read_model(source: str | Path) -> ModelShape:
    """Read the shape from a `config.json`, a folder that holds one, or a Hugging Face hub id."""
    config = _Config(_read_json(_locate(str(source))), str(source))
    layers = config.number("num_hidden_layers")
    if layers > _MOST_LAYERS:
        raise FormatError(f"{source}: num_hidden_layers is {layers}; at most {_MOST_LAYERS} are supported.")
    experts = config.number("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
    top_k = config.number("num_experts_per_tok", "experts_per_token", "moe_k")
    # Only these keep their experts' width under the name that the others use for dense layers.
    plain = config.architecture.startswith(("gpt_oss", "granitemoe", "minimax_m2", "mixtral", "olmoe", "phimoe"))
    width = config.number("intermediate_size" if plain else "moe_intermediate_size")
    groups = config.number("n_group", default=1, least=0) or 1
    moe_layer_ids = _moe_layer_ids(config, layers)
    if top_k > experts or experts % groups or not moe_layer_ids:
        raise FormatError(
            f"{source}: {experts} experts in {groups} groups with top-{top_k} in {len(moe_layer_ids)} MoE layers is "
            "not a possible model. It needs an MoE layer, top-k at most the experts, and groups that divide them."
        )
    shared = width * config.count("n_shared_experts", "moe_num_shared_experts")
    dtype_bits = 32 if (config.values.get("dtype") or config.values.get("torch_dtype")) == "float32" else 16
    return ModelShape(
        name=str(source),
        architecture=config.architecture,
        layers=layers,
        moe_layer_ids=moe_layer_ids,
        hidden_size=config.number("hidden_size"),
        vocab_size=config.number("vocab_size"),
        experts=experts,
        top_k=top_k,
        expert_width=width,
        groups=groups,
        top_groups=min(config.count("topk_group") or groups, groups),
        shared_width=shared or config.count("shared_expert_intermediate_size", "shared_intermediate_size"),
        dense_width=config.number("intermediate_size") if len(moe_layer_ids) < layers else 0,
        tied_embeddings=config.values.get("tie_word_embeddings") is True,
        dtype_bits=dtype_bits,
        weight_bits=_quantised_bits(config) or dtype_bits,
        **_attention(config, layers),
    )


class _Config:
    """The keys of a config, with errors that name the one at fault."""

    def __init__(self, values: dict[str, Any], source: str) -> None:
        text = values.get("text_config")
        self.values = {**values, **text} if isinstance(text, dict) else values
        self.source = source
        self.architecture = str(self.values.get("model_type")).removesuffix("_text").replace("_vl_", "_")
        if self.architecture not in ARCHITECTURES:
            kind = self.values.get("model_type")
            problem = f"unknown architecture {kind!r}" if kind else "the config lacks the key model_type"
            raise FormatError(f"{source}: {problem}. The MoE model types supported are {', '.join(ARCHITECTURES)}.")

    def number(self, *keys: str, default: int | None = None, least: int = 1) -> int:
        for key in keys:
            if (value := self.values.get(key)) is None:
                continue
            if type(value) not in (int, float) or not least <= value <= _LARGEST_NUMBER or value % 1:
                raise FormatError(
                    f"{self.source}: {key} is {value!r}; expected a whole number from {least} to {_LARGEST_NUMBER}."
                )
            return int(value)
        if default is None:
            raise FormatError(
                f"{self.source}: the config lacks the key {' or '.join(keys)}, which {self.architecture} needs. "
                "Add it, or use the config.json that came with the model."
            )
        return default

    def count(self, *keys: str) -> int:
        return self.number(*keys, default=0, least=0)

    def sequence(self, key: str) -> list[Any]:
        value = self.values.get(key) or []
        if not isinstance(value, list):
            raise FormatError(f"{self.source}: {key} is {value!r}; expected a list.")
        return value


def _moe_layer_ids(config: _Config, layers: int) -> tuple[int, ...]:
    if kinds := config.sequence("mlp_layer_types"):
        return tuple(layer for layer, kind in enumerate(kinds[:layers]) if kind != "dense")
    first = config.count("first_k_dense_replace", "moe_layer_start_index")
    every = config.number("moe_layer_freq", default=1)
    last_of = config.number("decoder_sparse_step", "moe_layer_interval", default=1)
    dense = config.sequence("mlp_only_layers")
    return tuple(i for i in range(first, layers) if i % every == 0 and (i + 1) % last_of == 0 and i not in dense)


def _attention(config: _Config, layers: int) -> dict[str, int]:
    heads = config.number("num_attention_heads")
    if config.architecture.startswith(("deepseek", "kimi", "glm4_moe_lite", "glm_moe_dsa")):
        rope_dim = config.number("qk_rope_head_dim")
        return {
            "heads": heads,
            "kv_heads": 1,
            "head_dim": config.number("qk_nope_head_dim") + rope_dim,
            "value_dim": config.number("v_head_dim"),
            "kv_rank": config.number("kv_lora_rank"),
            "q_rank": config.count("q_lora_rank"),
            "rope_dim": rope_dim,
            "index_heads": config.count("index_n_heads"),
            "index_dim": config.count("index_head_dim"),
            "index_top_k": config.count("index_topk"),
        }
    head_dim = config.number("head_dim", default=max(config.number("hidden_size") // heads, 1))
    window = 0 if config.values.get("use_sliding_window") is False else config.count("sliding_window")
    kinds = config.sequence("layer_types")[:layers]
    return {
        "heads": heads,
        "kv_heads": config.number("num_key_value_heads"),
        "head_dim": head_dim,
        "value_dim": head_dim,
        "window": window,
        "window_layers": (kinds.count("sliding_attention") if kinds else layers) if window else 0,
    }


def _quantised_bits(config: _Config) -> int | None:
    scheme = config.values.get("quantization_config")
    if not scheme:
        return None
    try:
        if groups := scheme.get("config_groups"):
            bits = min(group["weights"]["num_bits"] for group in groups.values())
        elif not (bits := scheme.get("bits")):
            method = str(scheme.get("quant_algo") or scheme["quant_method"]).lower()
            bits = 4 if re.search("fp4|int4|w4", method) else 8 if re.search("fp8|int8|w8", method) else None
    except (AttributeError, KeyError, TypeError):
        bits = None
    if bits not in range(1, 17):
        raise FormatError(
            f"{config.source}: quantization_config does not say how many bits a weight takes. "
            'Add "bits" to it in a copy of the config, such as "bits": 4.'
        )
    return int(bits)


def _locate(source: str) -> Path:
    path = Path(source)
    try:
        if path.is_dir():
            return path / "config.json"
        if path.exists() or path.suffix == ".json" or not _HUB_ID.fullmatch(source):
            return path
    except OSError:
        return path
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(source, "config.json"))
    except ImportError as error:
        raise FormatError(
            f"{source} is no file or folder, and a hub id needs huggingface_hub: pip install 'eplb[hf]'."
        ) from error
    except Exception as error:  # the hub's client raises many kinds, some from its HTTP library
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise FormatError(
            f"{source} is no file or folder, and the hub gave no config.json for it ({cause}). "
            "Check the id and your access, or give the path of the config.json."
        ) from error


def _read_json(path: Path) -> dict[str, Any]:
    advice = "Give a model's config.json, its folder, or a hub id such as Qwen/Qwen3-30B-A3B."
    try:
        with open(path, "rb") as file:
            values = json.loads(file.read(_LARGEST_CONFIG))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}. {advice}") from error
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON ({error}). {advice}") from error
    if not isinstance(values, dict):
        raise FormatError(f"{path} holds no JSON object. {advice}")
    return values
