"""Build our model from a checkpoint's tensors, as one choice of switches reads them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from ...exporting.fields import share_of
from ...model.configuration_tinygpt import TinyGPTConfig
from ...model.modeling_tinygpt import TinyGPTForCausalLM
from ..structure.anatomy import Anatomy
from ..structure.blocks import Block
from ..structure.parts import Part
from ..structure.positions import NONE, ROTARY, SINUSOIDS, sinusoid_table, to_our_rotary_layout
from .choice import Choice

Weights = dict[str, Tensor | None]  # None where the source has nothing


def assemble(
    anatomy: Anatomy, choice: Choice, context: int, tokens: Tensor | None = None, **fields: Any
) -> TinyGPTForCausalLM:
    """A model that shares the source's memory wherever it can. With `tokens`, its vocabulary is only those ids.

    A parameter that our model has and the source lacks, such as one of a pair of biases, is neutral and frozen.
    """
    weights = _outer_weights(anatomy, choice, context, slice(None) if tokens is None else tokens)
    for layer, block in enumerate(anatomy.blocks):
        parts = _attention(block, choice) | _qk_norms(anatomy, choice, layer) | _mlp(block, choice)
        if choice.mixes_norms:
            parts |= _mirrored_heads(parts, choice)
        for ours, theirs in {"attention_norm": choice.norms.attention, "mlp_norm": choice.norms.mlp}.items():
            parts |= _norm(ours, anatomy.norm(theirs, layer), choice, choice.width) if theirs else {}
        weights |= {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}

    vocabulary = len(choice.tables.embedding.weight if tokens is None else tokens)
    with torch.device("meta"), no_init_weights():  # even with no values, initialising takes a third of a trial
        model = TinyGPTForCausalLM(_config(anatomy, choice, weights, vocabulary, context, fields))
    for name, empty in model.state_dict(keep_vars=True).items():
        path, _, leaf = name.rpartition(".")
        given = weights[name]
        tensor = _neutral(empty.shape, leaf) if given is None else given
        if isinstance(empty, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=given is not None)
        setattr(model.get_submodule(path), leaf, tensor)
    if choice.tables.head is None:
        model.lm_head.weight = model.model.embed_tokens.weight
    if (rotary := model.model.rotary_emb) is not None:
        rotary.weight = rotary.initial_table()
    return model.eval()


def take_ownership(model: TinyGPTForCausalLM, borrowed: bool) -> None:
    """Give each tensor memory of its own. If the source's tensors are not `borrowed` from a caller, most can stay."""
    taken = set()
    for tensor in (*model.parameters(), *model.buffers()):
        storage = tensor.untyped_storage()
        if borrowed or storage.data_ptr() in taken or storage.nbytes() != tensor.nbytes or not tensor.is_contiguous():
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        taken.add(storage.data_ptr())


def _neutral(shape: torch.Size, leaf: str) -> Tensor:
    """A bias, a gain or a matrix that changes nothing."""
    return torch.zeros(shape) if leaf == "bias" else torch.ones(shape) if len(shape) == 1 else torch.eye(shape[0])


def _config(
    anatomy: Anatomy, choice: Choice, weights: Weights, vocabulary: int, context: int, fields: dict[str, Any]
) -> TinyGPTConfig:
    def has(*endings: str) -> bool:
        return any(tensor is not None and name.endswith(endings) for name, tensor in weights.items())

    table = choice.tables.positions
    added = "learned" if table is not None and table.name not in anatomy.constants.sinusoids else "sinusoidal"
    is_rotary, has_norms = choice.positions in ROTARY, choice.norm_type != "none"
    head_size = choice.head_size * (2 if choice.mixes_norms else 1)
    eps_ratio = _variance_ratio(choice, choice.width)
    return TinyGPTConfig(
        vocab_size=vocabulary,
        hidden_size=anatomy.width,
        num_hidden_layers=len(anatomy.blocks),
        num_attention_heads=choice.heads,
        num_key_value_heads=choice.kv_heads,
        head_dim=head_size,
        intermediate_size=choice.wiring.mlp_size,
        max_position_embeddings=context,
        norm_type=choice.norm_type.partition("-")[0],
        norm_placement=choice.norm_placement if has_norms else "pre",
        embedding_norm=has_norms and choice.norms.embedding is not None,
        final_norm=has_norms and choice.norms.final is not None,
        qk_norm=choice.qk_norm != "none",
        rms_norm_eps=choice.norm_eps * eps_ratio,
        final_norm_eps=(choice.final_norm_eps or choice.norm_eps) * eps_ratio,
        position_embedding_type="rotary" if is_rotary else "none" if choice.positions == NONE else added,
        rope_parameters={"rope_type": "default", "rope_theta": choice.theta if is_rotary else 1e4},
        partial_rotary_factor=share_of(choice.rotated, head_size) if is_rotary else 1.0,
        embedding_scale=choice.embedding_scale,
        attention_scale=choice.scale,
        hidden_act=choice.activation,
        gated_mlp=choice.wiring.gated,
        attention_bias=has("qkv_proj.bias"),
        attention_out_bias=has("o_proj.bias"),
        mlp_bias=has("gate_proj.bias", "up_proj.bias", "down_proj.bias"),
        norm_bias=has("norm.bias"),
        lm_head_bias=has("lm_head.bias"),
        tie_word_embeddings=choice.tables.head is None,
        initializer_range=0.02,
        scale_residual_init=False,
        **fields,
    )


def _outer_weights(anatomy: Anatomy, choice: Choice, context: int, tokens: Tensor | slice) -> Weights:
    tables = choice.tables
    weights: Weights = {
        "model.embed_tokens.weight": tables.embedding.weight[tokens],
        "lm_head.weight": (tables.head or tables.embedding).weight[tokens],
        "lm_head.bias": None if tables.head_bias is None else tables.head_bias[tokens],
    }
    if tables.positions is not None:
        weights["model.embed_positions.weight"] = tables.positions.weight[:context]
    elif choice.positions in SINUSOIDS:
        weights["model.embed_positions.weight"] = sinusoid_table(choice.positions, context, anatomy.width, choice.theta)
    for ours, theirs in {"model.embedding_norm": choice.norms.embedding, "model.norm": choice.norms.final}.items():
        if theirs is not None:
            weights |= _norm(ours, anatomy.norm(theirs), choice, choice.width)
    return weights


def _variance_ratio(choice: Choice, size: int) -> float:
    """Biased over unbiased variance, if the source uses the latter. Scaling gain and epsilon converts the norm."""
    return max(size - 1, 1) / size if choice.norm_type == "layer-unbiased" else 1.0


def _norm(ours: str, part: Part | None, choice: Choice, size: int) -> Weights:
    ratio = _variance_ratio(choice, size)
    if part is None:
        return {f"{ours}.weight": None if ratio == 1 else torch.full([size], ratio**0.5), f"{ours}.bias": None}
    gain = part.weight + 1 if choice.norm_type == "rms-plus-one" else part.weight * ratio**0.5
    return {f"{ours}.weight": gain, f"{ours}.bias": part.bias}


def _qk_norms(anatomy: Anatomy, choice: Choice, layer: int) -> Weights:
    if choice.qk_norm == "none":
        return {}
    slots = anatomy.qk_norms[:: -1 if choice.qk_norm == "learned-swapped" else 1]
    query, key = (anatomy.norm(slots[end], layer) if slots else None for end in (0, -1))
    kind, size = _as_qk_norm(choice), choice.head_size
    weights = _norm("self_attn.q_norm", query, kind, size) | _norm("self_attn.k_norm", key, kind, size)
    return {name: None if tensor is None else _in_our_order(tensor, choice) for name, tensor in weights.items()}


def _as_qk_norm(choice: Choice) -> Choice:
    """The choice with the QK norm's kind as its `norm_type`."""
    return choice.but(norm_type="rms") if choice.mixes_norms else choice


def _mirrored_heads(parts: Weights, choice: Choice) -> Weights:
    """Append each head's negative to it. Its mean is then zero, so our layer norm acts as the source's RMS norm.

    The added features get a gain of zero, and the projection does not read them.
    """

    def doubled(rows: Tensor, factor: float) -> Tensor:
        heads = rows.unflatten(0, (-1, choice.head_size))
        return torch.cat([heads, factor * heads], dim=1).flatten(0, 1)

    out = parts["self_attn.o_proj.weight"]
    changed: Weights = {"self_attn.o_proj.weight": doubled(torch.eye(choice.width) if out is None else out.T, 0).T}
    for name, tensor in parts.items():
        if "qkv_proj" in name and tensor is not None:
            changed[name] = doubled(tensor, -1)
        elif name.endswith("_norm.weight"):
            changed[name] = doubled(torch.ones(choice.head_size) if tensor is None else tensor, 0)
    return changed


def _in_our_order(rows: Tensor, choice: Choice) -> Tensor:
    return to_our_rotary_layout(rows, choice.positions, choice.head_size, choice.rotated)


def _qk_factor(choice: Choice) -> float:
    """A factor for queries and keys, before their norm, under which our one epsilon acts as that norm's own."""
    if choice.qk_norm == "none":
        return 1.0
    ours = choice.norm_eps * _variance_ratio(choice, choice.width)
    theirs = (choice.qk_norm_eps or choice.norm_eps) * _variance_ratio(_as_qk_norm(choice), choice.head_size)
    return (ours / theirs) ** 0.5


def _linear(block: Block, slot: str, choice: Choice) -> tuple[Tensor, Tensor | None]:
    part = block[slot]
    return part.weight.T if choice.wiring.transposed else part.weight, part.bias


def _attention(block: Block, choice: Choice) -> Weights:
    wiring = choice.wiring
    layers = [_linear(block, slot, choice) for slot in wiring.qkv]
    matrices = [weight for weight, _ in layers]
    biases = [torch.zeros(len(weight)) if bias is None else bias for weight, bias in layers]
    out, out_bias = _linear(block, wiring.out, choice) if wiring.out else (None, None)
    if _is_cyclic(choice):
        out = _neighbours_share((torch.eye(choice.width) if out is None else out).T, choice).T
    return {
        "self_attn.qkv_proj.weight": _fuse(matrices, choice),
        "self_attn.qkv_proj.bias": _fuse(biases, choice) if any(b is not None for _, b in layers) else None,
        "self_attn.o_proj.weight": out,
        "self_attn.o_proj.bias": out_bias,
    }


def _fuse(tensors: list[Tensor], choice: Choice) -> Tensor:
    """Join queries, keys and values into one tensor, in that order."""
    letters = choice.wiring.letters(choice.qkv_order)
    keeps_order = choice.qkv_layout == "blocks" and choice.positions not in ROTARY and not _is_cyclic(choice)
    factor = _qk_factor(choice)
    if letters == ["qkv"] and keeps_order and factor == 1:
        return tensors[0]  # a search would otherwise spend most of its time copying this
    groups = choice.kv_heads if choice.qkv_layout == "interleaved" else 1
    rows: dict[str, Tensor] = {}
    for tensor, held in zip(tensors, letters, strict=True):
        sizes = [choice.wiring.size_of(letter) // groups for letter in held]
        pieces = tensor.unflatten(0, (groups, -1)).split_with_sizes(sizes, dim=1)
        rows |= {letter: piece.flatten(0, 1) for letter, piece in zip(held, pieces, strict=True)}
    if _is_cyclic(choice):
        rows["q"] = _neighbours_share(rows["q"], choice)
    queries, keys = (_in_our_order(rows[letter] if factor == 1 else rows[letter] * factor, choice) for letter in "qk")
    return torch.cat([queries, keys, rows["v"]])


def _is_cyclic(choice: Choice) -> bool:
    return choice.kv_sharing == "cyclic" and 1 < choice.kv_heads < choice.heads


def _neighbours_share(rows: Tensor, choice: Choice) -> Tensor:
    """Reorder query heads so that neighbours share a key/value head, where the source used `repeat`."""
    return rows.unflatten(0, (-1, choice.kv_heads, choice.head_size)).transpose(0, 1).flatten(0, 2)


def _mlp(block: Block, choice: Choice) -> Weights:
    wiring = choice.wiring
    if wiring.down is None:
        return {}
    inputs = [_linear(block, slot, choice) for slot in wiring.up]
    if wiring.gated and len(inputs) == 1:
        weight, bias = inputs[0]
        inputs = list(zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True))
    names = ["gate", "up"][:: 1 if choice.gate_order == "gate-first" else -1] if wiring.gated else ["up"]
    weights: Weights = {}
    for name, (weight, bias) in zip([*names, "down"], [*inputs, _linear(block, wiring.down, choice)], strict=True):
        weights |= {f"mlp.{name}_proj.weight": weight, f"mlp.{name}_proj.bias": bias}
    return weights
