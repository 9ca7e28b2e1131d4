"""The adapter that TransformerLens loads through its entry point. Nothing imports it unless TransformerLens is in use.

Shapes: B batch, T tokens, H query heads, G key/value heads, D head size.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES, ArchitectureAdapterFactory
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import generalized_components as bridges
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter

from .exporting.fields import spelled_out, unheld_fields
from .model.configuration_tinygpt import TinyGPTConfig
from .model.modeling_tinygpt import TinyGPTForCausalLM, rotate
from .runtime.errors import InputError

PROCESSING_TOLERANCE = 3e-3  # of the largest logit: above the rounding of TF32, and below any fault seen on tiny models


def split_qkv(attention: Any) -> tuple[nn.Linear, ...]:
    """The fused projection as three layers, for queries, keys and values."""
    fused, sizes = attention.qkv_proj, [count * attention.head_dim for count in attention.head_counts]
    layers = tuple(nn.Linear(fused.in_features, size, fused.bias is not None, device="meta") for size in sizes)
    for name, parameter in fused.named_parameters():
        for layer, rows in zip(layers, parameter.detach().split(sizes), strict=True):
            setattr(layer, name, nn.Parameter(rows))
    return layers


def fold_embedding_scale(model: Any) -> None:
    """Move the scale into an untied table, so that `W_E` and `hook_embed` are what the residual stream receives."""
    table, scale = model.model.embed_tokens, model.config.embedding_scale
    if scale != 1:
        table.weight = nn.Parameter(table.weight.detach() * scale)
        model.config = model.model.config = copy.deepcopy(model.config)  # another model may share it
        model.config.embedding_scale, model.config.tie_word_embeddings = 1.0, False


@torch.no_grad()
def probe_logits(model: Any) -> Tensor:
    """Centred logits for a few tokens, with no dropout and none of the user's hooks."""
    tokens = torch.arange(min(8, model.config.max_position_embeddings), device=model.device) % model.config.vocab_size
    hooks = {point: point._forward_hooks for point in model.modules() if isinstance(point, HookPoint)}
    training = model.training
    try:
        for point in hooks:
            point._forward_hooks = {}
        logits = model.eval()(tokens[None]).logits.float()
    finally:
        model.train(training)
        for point, kept in hooks.items():
            point._forward_hooks = kept
    return logits - logits.mean(-1, keepdim=True)


class Attention(bridges.JointQKVAttentionBridge):
    """TransformerLens's hooked attention, after our own norms, rotation and scale."""

    def __init__(self, cfg: Any) -> None:
        parts = {"qkv": bridges.LinearBridge("qkv_proj"), "o": bridges.LinearBridge("o_proj")}
        if cfg.use_qk_norm:
            parts |= {name: bridges.NormalizationBridge(name, cfg) for name in ("q_norm", "k_norm")}
        super().__init__("self_attn", cfg, split_qkv, parts)
        if cfg.positional_embedding_type == "rotary":
            self.hook_rot_q, self.hook_rot_k = HookPoint(), HookPoint()

    def _reconstruct_attention(self, q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Any:
        size = self.config.d_head
        q, k, v = (each.reshape(*each.shape[:2], -1, size) for each in (q, k, v))  # (B, T, H or G, D)
        if self.config.use_qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if (rotation := kwargs.get("rotation")) is not None:
            q = self.hook_rot_q(rotate(q.transpose(1, 2), *rotation)).transpose(1, 2)
            k = self.hook_rot_k(rotate(k.transpose(1, 2), *rotation)).transpose(1, 2)
        q = q * (self.original_component.scaling * size**0.5)  # the base class divides by the root of D
        mask, cache = kwargs.get("attention_mask"), kwargs.get("cache")
        return super()._reconstruct_attention(q, k, v, attention_mask=mask, past_key_values=cache)


class GatedMLP(bridges.GatedMLPBridge):
    """Keeps running our MLP after weight processing. The base class's own takes most activations for SiLU."""

    set_processed_weights = bridges.MLPBridge.set_processed_weights


class Block(bridges.BlockBridge):
    """A block whose `hook_resid_mid` is on the residual stream. In the base class, an edit reaches only the MLP."""

    hook_aliases = {name: to for name, to in bridges.BlockBridge.hook_aliases.items() if name != "hook_resid_mid"}

    def __init__(self, cfg: Any, parts: dict[str, Any], norm_first: bool) -> None:
        super().__init__("model.layers", cfg, parts, mlp_reads_resid_directly=not norm_first)
        if cfg.attn_only:
            self.hook_aliases = {name: to for name, to in self.hook_aliases.items() if name != "hook_mlp_out"}
        else:
            self.hook_resid_mid = HookPoint()

    def set_original_component(self, block: Any) -> None:
        super().set_original_component(block)
        block._add = self._add

    def _add(self, stream: Tensor, norm: nn.Module, layer: Any) -> Tensor:
        block = self.original_component
        if layer is getattr(block, "mlp", None):
            stream = self.hook_resid_mid(stream)
        return type(block)._add(block, stream, norm, layer)


class TinyGPTAdapter(ArchitectureAdapter):
    """Gives each of the model's modules its TransformerLens name."""

    def prepare_model(self, hf_model: Any) -> None:
        """Set everything up here, because the constructor is shown only a few of the config's fields."""
        config = hf_model.config
        if names := unheld_fields(config, "transformer_lens"):
            raise InputError(f"TransformerLens cannot hold {spelled_out(config, names)}. Try nnsight.")
        self.model = hf_model
        self._describe(config)
        self.component_mapping = self._components(config)
        self.weight_processing_conversions = self._qkvo_weight_conversions(include_biases=True)
        # A norm folds only if the residual stream bypasses it. Centring needs a norm before every reader of the
        # stream, and none among its writers.
        self.supports_fold_ln = config.norm_placement == "pre"
        self.supports_center_writing_weights = self.supports_fold_ln and config.final_norm and not config.embedding_norm

        hf_model.set_attn_implementation("eager")  # for the form of its mask
        fold_embedding_scale(hf_model)
        if config.position_embedding_type == "sinusoidal":  # weight processing skips buffers
            positions = hf_model.model.embed_positions
            positions.weight = nn.Parameter(positions.weight, requires_grad=False)

    def preprocess_weights(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        self.unprocessed_logits = probe_logits(self.model)
        return state_dict

    def postprocess_weights(self, bridge: Any) -> None:
        """Check that the predictions are as they were, since TransformerLens gets some models wrong with no error."""
        before, after = self.unprocessed_logits, probe_logits(self.model)
        tolerance = max(PROCESSING_TOLERANCE, torch.finfo(self.model.dtype).eps ** 0.5)
        if (after - before).abs().max() > tolerance * before.abs().max():
            raise InputError(
                "TransformerLens's weight processing changed this model's predictions. It cannot hold qk_norm=True "
                "with refactor_factored_attn_matrices, nor in release 4.3 a vocab_size or intermediate_size that "
                "equals hidden_size. Load the model again, and use enable_compatibility_mode(no_processing=True)."
            )

    def _describe(self, config: TinyGPTConfig) -> None:
        cfg = self.cfg
        cfg.default_prepend_bos = cfg.tokenizer_prepends_bos = False  # training puts no start token before a window
        cfg.normalization_type = {"layer": "LN", "rms": "RMS", "none": None}[config.norm_type]
        cfg.uses_rms_norm = cfg.final_rms = config.norm_type == "rms"
        cfg.post_embedding_ln = config.embedding_norm and config.norm_type != "none"
        cfg.attn_only = not config.intermediate_size
        cfg.use_qk_norm = config.qk_norm
        cfg.attn_scale = 1 / config.attention_scale
        positions = config.position_embedding_type
        cfg.positional_embedding_type = positions if positions in ("rotary", "none") else "standard"
        if positions == "rotary":
            cfg.rotary_dim, cfg.rotary_base = config.rotary_dim, config.rope_parameters["rope_theta"]

    def _components(self, config: TinyGPTConfig) -> dict[str, Any]:
        cfg, final_cfg = self.cfg, copy.copy(self.cfg)
        final_cfg.eps = config.final_norm_eps  # TransformerLens 4.3 does not ask the module

        def norm(name: str, module: str, present: bool, cfg: Any = cfg) -> dict[str, Any]:
            return {name: bridges.NormalizationBridge(module, cfg)} if present and cfg.normalization_type else {}

        parts = norm("ln1", "attention_norm", True) | {"attn": Attention(cfg)}
        if not cfg.attn_only:
            parts |= norm("ln2", "mlp_norm", True)
            layers = {"in": "up_proj", "out": "down_proj"} | ({"gate": "gate_proj"} if config.gated_mlp else {})
            linears = {name: bridges.LinearBridge(module) for name, module in layers.items()}
            parts["mlp"] = (GatedMLP if config.gated_mlp else bridges.MLPBridge)("mlp", cfg, linears)

        components = {"embed": bridges.EmbeddingBridge("model.embed_tokens")}
        if cfg.positional_embedding_type == "standard":
            # After a norm, `hook_embed` includes the positions. `decompose_resid` would add a `pos_embed` once more.
            name = "embed_pos" if cfg.post_embedding_ln and config.norm_placement == "pre" else "pos_embed"
            components[name] = bridges.PosEmbedBridge("model.embed_positions")
        return {
            **components,
            **norm("embed_ln", "model.embedding_norm", config.embedding_norm),
            "blocks": Block(cfg, parts, norm_first="ln1" in parts and config.norm_placement == "pre"),
            **norm("ln_final", "model.norm", config.final_norm, final_cfg),
            "unembed": bridges.UnembeddingBridge("lm_head", cfg),
        }


def register() -> None:
    """List the adapter where `boot_transformers` looks, which is a table that entry points do not reach."""
    ArchitectureAdapterFactory.discover_entry_points()  # first, or it would warn that the name is taken
    ArchitectureAdapterFactory.register_adapter(TinyGPTForCausalLM.__name__, TinyGPTAdapter)
    SUPPORTED_ARCHITECTURES[TinyGPTForCausalLM.__name__] = TinyGPTAdapter
