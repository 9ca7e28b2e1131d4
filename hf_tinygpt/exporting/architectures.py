"""The architectures of Transformers and llama.cpp, and which of them can hold a given set of switches."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from ..model.configuration_tinygpt import TOKEN_ID_FIELDS, TinyGPTConfig
from ..runtime.errors import InputError
from .fields import spelled_out

BIASES = ("attention_bias", "attention_out_bias", "mlp_bias", "norm_bias")
MLP_SWITCHES = ("gated_mlp", "hidden_act", "mlp_bias")
TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")
# The fields that are copied into a stock config, with the other names that stock classes have for them.
_COPIED = {
    **dict.fromkeys(("vocab_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"), ()),
    **dict.fromkeys(("head_dim", "num_key_value_heads", "rope_parameters", "mlp_bias", "tie_word_embeddings"), ()),
    **dict.fromkeys(TOKEN_ID_FIELDS, ()),
    "hidden_size": ("word_embed_proj_dim",),
    "intermediate_size": ("n_inner", "ffn_dim"),
    "hidden_act": ("activation_function",),
    "rms_norm_eps": ("norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
    "attention_bias": ("use_qkv_bias", "use_bias"),
    "attention_dropout": ("attn_pdrop", "attention_probs_dropout_prob"),
    "residual_dropout": ("resid_pdrop", "hidden_dropout", "hidden_dropout_prob", "dropout"),
    "embedding_dropout": ("embd_pdrop",),
}


@dataclass(frozen=True)
class Architecture:
    name: str  # a `model_type` in Transformers, an architecture in llama.cpp
    allows: dict[str, tuple[Any, ...]]  # the values that it supports, of each switch that cannot be folded into weights
    names: dict[str, str]  # Transformers' name for each of our modules; three for a split QKV
    biases: tuple[str, ...] = ()  # those that it always has
    fills_width: bool = False  # heads x head size must equal the width
    groups_heads: bool = True  # it can have fewer key/value heads than query heads
    has_head_bias: bool = False
    rotates_part: bool = False  # it has a `partial_rotary_factor`
    pairs_neighbours: bool = False  # its rotary embedding pairs feature i with i + 1, and ours with i + D/2
    mirrors_stream: bool = False  # its layer norms emulate RMS norms, at twice the width

    def obstacles(self, config: TinyGPTConfig) -> list[str]:
        """The names of the switches in `config` that this architecture cannot hold."""
        at_fault = [name for name, values in self.allows.items() if getattr(config, name) not in values]
        if config.final_norm and config.norm_placement == "pre" and config.final_norm_eps != config.rms_norm_eps:
            at_fault.append("final_norm_eps")
        if config.position_embedding_type == "rotary" and config.rotary_dim < config.head_dim and not self.rotates_part:
            at_fault.append("partial_rotary_factor")
        if self.fills_width and config.qk_norm and config.num_attention_heads * config.head_dim < config.hidden_size:
            at_fault.append("head_dim")  # padding a head would change its norm
        if ACT2FN[config.hidden_act].state_dict() and "hidden_act" not in at_fault:
            at_fault.append("hidden_act")  # it has weights of its own
        if config.intermediate_size:
            return at_fault
        # Any MLP of zeros will do, but after it a post-norm block would norm the stream a second time.
        adds_norm = config.norm_placement == "post"
        return [name for name in at_fault if name not in MLP_SWITCHES] + ["intermediate_size"] * adds_norm

    def only(self, **allows: tuple[Any, ...]) -> "Architecture":
        return replace(self, allows=self.allows | allows)


def _mirrored(architecture: Architecture) -> Architecture:
    return replace(architecture, mirrors_stream=True).only(norm_type=("rms",))


def _graph(positions: str, norm: str, gated: bool = False, placement: str = "pre") -> dict[str, tuple[Any, ...]]:
    return {
        "position_embedding_type": ("rotary",) if positions == "rotary" else ("learned", "sinusoidal", "none"),
        "qk_norm": (False,),
        "norm_type": (norm,),
        "gated_mlp": (gated,),
        "norm_placement": (placement,),
        "final_norm": (True,) if placement == "pre" else (False, True),  # there it becomes one more layer
        "embedding_norm": (False,),
        "lm_head_bias": (False, True) if norm == "layer" else (False,),  # it is folded into the last norm's bias
    }


def _in_layer(prefix: str, **names: str) -> dict[str, str]:
    return {part: " ".join(f"{prefix}.{{}}.{piece}" for piece in name.split()) for part, name in names.items()}


_LLAMA_NAMES = {"embed_tokens": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"} | _in_layer(
    "model.layers",
    attention_norm="input_layernorm",
    qkv_proj="self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    q_norm="self_attn.q_norm",
    k_norm="self_attn.k_norm",
    o_proj="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    gate_proj="mlp.gate_proj",
    up_proj="mlp.up_proj",
    down_proj="mlp.down_proj",
)
_APERTUS_NAMES = _LLAMA_NAMES | _in_layer(
    "model.layers", attention_norm="attention_layernorm", mlp_norm="feedforward_layernorm"
)
_PERSIMMON_NAMES = (_LLAMA_NAMES | {"norm": "model.final_layernorm"}) | _in_layer(
    "model.layers",
    qkv_proj="self_attn.query_key_value",
    q_norm="self_attn.q_layernorm",
    k_norm="self_attn.k_layernorm",
    o_proj="self_attn.dense",
    up_proj="mlp.dense_h_to_4h",
    down_proj="mlp.dense_4h_to_h",
)
_GPT2_NAMES = {
    "embed_tokens": "transformer.wte",
    "embed_positions": "transformer.wpe",
    "norm": "transformer.ln_f",
    "lm_head": "lm_head",
} | _in_layer(
    "transformer.h",
    attention_norm="ln_1",
    qkv_proj="attn.c_attn",
    o_proj="attn.c_proj",
    mlp_norm="ln_2",
    up_proj="mlp.c_fc",
    down_proj="mlp.c_proj",
)
_BERT_NAMES = {
    "embed_tokens": "bert.embeddings.word_embeddings",
    "embed_positions": "bert.embeddings.position_embeddings",
    "embedding_norm": "bert.embeddings.LayerNorm",
    "lm_head": "lm_head.decoder",
} | _in_layer(
    "bert.encoder.layer",
    qkv_proj="attention.self.query attention.self.key attention.self.value",
    o_proj="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up_proj="intermediate.dense",
    down_proj="output.dense",
    mlp_norm="output.LayerNorm",
)
_OPT_NAMES = {
    "embed_tokens": "model.decoder.embed_tokens",
    "embed_positions": "model.decoder.embed_positions",
    "lm_head": "lm_head",
} | _in_layer(
    "model.decoder.layers",
    qkv_proj="self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    o_proj="self_attn.out_proj",
    attention_norm="self_attn_layer_norm",
    up_proj="fc1",
    down_proj="fc2",
    mlp_norm="final_layer_norm",
)

GPT2 = Architecture("gpt2", _graph("table", "layer"), _GPT2_NAMES, BIASES, fills_width=True, groups_heads=False)
_NEMOTRON = Architecture("nemotron", _graph("rotary", "layer"), _LLAMA_NAMES, ("norm_bias",), rotates_part=True).only(
    position_embedding_type=("rotary", "none")  # for none, only added features of zeros are rotated
)
_LLAMA = Architecture("llama", _graph("rotary", "rms", gated=True), _LLAMA_NAMES)
_ARCEE = Architecture("arcee", _graph("rotary", "rms"), _LLAMA_NAMES)
_STABLELM = replace(_NEMOTRON, name="stablelm", fills_width=True).only(
    gated_mlp=(True,), attention_out_bias=(False,), mlp_bias=(False,)
)
_QWEN3 = replace(_LLAMA, name="qwen3").only(qk_norm=(True,), mlp_bias=(False,))
_APERTUS = replace(_QWEN3, name="apertus", names=_APERTUS_NAMES).only(gated_mlp=(False,))
_PERSIMMON = replace(
    GPT2, name="persimmon", allows=_graph("rotary", "layer"), names=_PERSIMMON_NAMES, rotates_part=True
).only(qk_norm=(True,))
_POST_NORM = replace(GPT2, allows=_graph("table", "layer", placement="post"))
_BERT = replace(_POST_NORM, name="bert-generation", names=_BERT_NAMES, has_head_bias=True).only(embedding_norm=(True,))
_OPT = replace(_POST_NORM, name="opt", names=_OPT_NAMES).only(rms_norm_eps=(1e-5,))
# Llama with a head bias: a class for mixtures of experts, used here with none.
_ERNIE = replace(_LLAMA, name="ernie4_5_moe", biases=BIASES[:3], has_head_bias=True, pairs_neighbours=True).only(
    lm_head_bias=(True,)
)
# Each graph of llama.cpp has one activation built in. ReLU is emulated with GELU, in float32 only.
_GGUF_GPT2 = GPT2.only(hidden_act=(*TANH_GELUS, "relu"))
_GGUF_NEMOTRON = replace(_NEMOTRON, fills_width=True).only(hidden_act=("relu2",))
_GGUF_LLAMA = replace(_LLAMA, pairs_neighbours=True).only(hidden_act=("silu", "swish"))
_GGUF_ARCEE = replace(_GGUF_LLAMA, name="arcee").only(
    gated_mlp=(False,), hidden_act=("relu2",), **dict.fromkeys(BIASES, (False,))
)
_GGUF_STABLELM = _STABLELM.only(hidden_act=("silu", "swish"))
_GGUF_QWEN3 = _QWEN3.only(hidden_act=("silu", "swish"), **dict.fromkeys(BIASES, (False,)))

# In order of preference.
STOCK = (
    GPT2,
    _NEMOTRON,
    _LLAMA,
    _ARCEE,
    _STABLELM,
    _ERNIE,
    _BERT,
    _OPT,
    _QWEN3,
    _APERTUS,
    _PERSIMMON,
    *map(_mirrored, (GPT2, _NEMOTRON, _STABLELM, _BERT, _OPT)),
)
LLAMA_CPP = (
    *(_GGUF_GPT2, _GGUF_NEMOTRON, _GGUF_LLAMA, _GGUF_ARCEE, _GGUF_STABLELM, _GGUF_QWEN3),
    *map(_mirrored, (_GGUF_GPT2, _GGUF_NEMOTRON, _GGUF_STABLELM)),
)


def stock_fields(stock: PreTrainedConfig) -> dict[str, str]:
    """Our field for each field of a stock config that is copied to or from ours."""
    return {theirs: ours for ours, others in _COPIED.items() for theirs in (ours, *others) if hasattr(stock, theirs)}


def nearest(architectures: tuple[Architecture, ...], config: TinyGPTConfig) -> Architecture:
    """The first architecture that holds `config`, or else the one with the fewest switches in the way."""
    return min(architectures, key=lambda architecture: len(architecture.obstacles(config)))


def choose(architectures: tuple[Architecture, ...], config: TinyGPTConfig, owner: str) -> Architecture:
    """The first architecture that holds `config`. Otherwise raises an error that names `owner` and the switches."""
    architecture = nearest(architectures, config)
    if at_fault := architecture.obstacles(config):
        raise InputError(
            f"{owner} has no architecture for this model: the nearest, {architecture.name}, cannot hold "
            f"{spelled_out(config, at_fault)}. Use {other_formats(config)}."
        )
    return architecture


def other_formats(config: TinyGPTConfig) -> str:
    """The formats to suggest after a refusal. Whatever llama.cpp holds, a stock class holds too."""
    return "--format onnx" if nearest(STOCK, config).obstacles(config) else "--format transformers or --format onnx"
