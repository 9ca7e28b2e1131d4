"""The TinyGPT decoder.

Shapes: B batch, T new tokens, S cached and new tokens, C width, H query heads, G key/value heads, D head size,
W window (`max_position_embeddings`), V vocabulary.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers import initialization as init
from transformers.activations import ACT2FN
from transformers.masking_utils import create_causal_mask, packed_sequence_mask_function
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, slice_logits_to_keep
from transformers.models.auto import modeling_auto
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import capture_outputs

from .configuration_tinygpt import TOKEN_ID_FIELDS, TinyGPTConfig
from .hub_tinygpt import TinyGPTHubMixin
from .window_tinygpt import TinyGPTGenerationMixin, positions_from_mask


def make_norm(config: TinyGPTConfig, eps: float, per_head: bool = False) -> nn.Module:
    size = config.head_dim if per_head else config.hidden_size
    if config.norm_type == "layer":
        return nn.LayerNorm(size, eps=eps, bias=config.norm_bias)
    return nn.RMSNorm(size, eps=eps) if config.norm_type == "rms" or per_head else nn.Identity()


def make_residual_projection(config: TinyGPTConfig, in_features: int, bias: bool) -> nn.Linear:
    projection: Any = nn.Linear(in_features, config.hidden_size, bias=bias)
    projection.writes_residual = True  # read by `_init_weights`
    return projection


class TinyGPTSinusoids(nn.Module):
    """A frozen table with a row for each position, to add to the embeddings or to rotate queries and keys by."""

    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__()
        self.window, self.is_rotary = config.max_position_embeddings, config.position_embedding_type == "rotary"
        self.size = config.rotary_dim if self.is_rotary else config.hidden_size
        self.base = config.rope_parameters["rope_theta"] if self.is_rotary else 10000.0
        # An added table is saved with the weights, so it can hold any author's layout of sinusoids.
        self.weight = nn.Buffer(self.initial_table().to(torch.get_default_dtype()), persistent=not self.is_rotary)

    def initial_table(self) -> Tensor:
        exponents = torch.arange(0, self.size, 2, dtype=torch.float32) / self.size  # rounded as stock classes do
        angles = torch.outer(torch.arange(self.window, dtype=torch.float32), 1 / self.base**exponents)  # (W, size / 2)
        cos, sin = angles.cos(), angles.sin()
        if self.is_rotary:  # cos and signed sin, in Llama's layout: feature i pairs with feature i + D/2
            return torch.stack((torch.cat((cos, cos), dim=-1), torch.cat((-sin, sin), dim=-1)))  # (2, W, D)
        return torch.stack((sin, cos), dim=-1).flatten(1)[:, : self.size].contiguous()  # (W, C)

    def forward(self, position_ids: Tensor) -> Tensor:
        return self.weight[..., position_ids, :]


def rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    if (size := cos.shape[-1]) < heads.shape[-1]:  # partly rotary: the later features pass unchanged
        return torch.cat((rotate(heads[..., :size], cos, signed_sin), heads[..., size:]), dim=-1)
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin)


def packed_documents(attention_mask: Any, position_ids: Tensor | None) -> Tensor | None:
    """Each token's document number, where positions restart in a padded batch. Transformers does this if unpadded."""
    if position_ids is None or not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        return None
    real = attention_mask.to(position_ids.device, torch.bool)
    positions = position_ids.expand_as(real)
    # Padding can hold any position, so a token is compared with the last real one before it.
    last_real = (real * torch.arange(real.shape[1], device=real.device)).cummax(dim=1).values
    previous = positions.masked_fill(~real, -1).gather(1, last_real)[:, :-1]
    restarts = real[:, 1:] & (positions[:, 1:] <= previous)
    if not torch.compiler.is_compiling() and not restarts.any():
        return None
    return nn.functional.pad(restarts.cumsum(dim=1), (1, 0))  # (B, T)


def eager_attention(
    module: "TinyGPTAttention",
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    key = key.repeat_interleave(module.num_key_value_groups, dim=1)  # (B, H, S, D)
    value = value.repeat_interleave(module.num_key_value_groups, dim=1)
    scores = query @ key.transpose(2, 3) * scaling  # (B, H, T, S)
    # Masking in half precision can overflow to -inf across a padding row, and softmax then gives NaN.
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if attention_mask is not None:
        scores = scores + attention_mask
    weights = nn.functional.dropout(scores.softmax(dim=-1).to(value.dtype), p=dropout, training=module.training)
    return (weights @ value).transpose(1, 2), weights  # (B, T, H, D)


class TinyGPTAttention(nn.Module):
    def __init__(self, config: TinyGPTConfig, layer_idx: int) -> None:
        super().__init__()
        heads, key_value_heads = config.num_attention_heads, config.num_key_value_heads
        self.config = config
        self.layer_idx = layer_idx
        self.is_causal = True
        self.head_dim = config.head_dim
        self.scaling = config.attention_scale
        self.attention_dropout = config.attention_dropout
        self.num_key_value_groups = heads // key_value_heads
        self.head_counts = (heads, key_value_heads, key_value_heads)
        self.qkv_proj = nn.Linear(config.hidden_size, sum(self.head_counts) * self.head_dim, config.attention_bias)
        self.o_proj = make_residual_projection(config, heads * self.head_dim, config.attention_out_bias)
        if config.qk_norm:
            self.q_norm, self.k_norm = (make_norm(config, config.rms_norm_eps, per_head=True) for _ in range(2))

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        rotation: tuple[Tensor, ...] | None = None,  # cos and signed sin, each (B, 1, T, D)
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        heads = self.qkv_proj(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # (B, H + 2G, T, D)
        if self.config.qk_norm:  # under autocast, in the stream's precision, like the other norms
            query, key, value = heads.to(hidden_states.dtype).split_with_sizes(self.head_counts, 1)
            heads = torch.cat((self.q_norm(query), self.k_norm(key), value), dim=1)
        if rotation is None:
            query, key, value = heads.split_with_sizes(self.head_counts, 1)
        else:  # queries and keys turn together, in half the operations
            queries, keys, values = self.head_counts
            turning, value = heads.split_with_sizes((queries + keys, values), 1)
            query, key = rotate(turning, *rotation).split_with_sizes((queries, keys), 1)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)  # (B, G, S, D)
        if query.is_mps:  # there, torch 2.8 to 2.11 attends wrongly to other inputs
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()

        attention_interface = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        dropout = self.attention_dropout if self.training else 0.0
        mixed, weights = attention_interface(  # nnterp finds the attention probabilities by this name
            self, query, key, value, attention_mask, scaling=self.scaling, dropout=dropout, **kwargs
        )
        return self.o_proj(mixed.flatten(2)), weights  # (B, T, C)


class TinyGPTMLP(nn.Module):
    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.act_fn = ACT2FN[config.hidden_act]
        self.down_proj = make_residual_projection(config, config.intermediate_size, config.mlp_bias)
        self.gate_proj = None
        if config.gated_mlp:
            self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.act_fn(self.up_proj(hidden_states)))
        return self.down_proj(self.act_fn(self.gate_proj(hidden_states)) * self.up_proj(hidden_states))


class TinyGPTBlock(GradientCheckpointingLayer):
    """Attention, then the MLP, each with a norm before it or after its residual sum."""

    def __init__(self, config: TinyGPTConfig, layer_idx: int) -> None:
        super().__init__()
        self.norm_first = config.norm_placement == "pre"
        self.attention_norm = make_norm(config, config.rms_norm_eps)
        self.self_attn = TinyGPTAttention(config, layer_idx)
        if config.intermediate_size:
            self.mlp_norm = make_norm(config, config.rms_norm_eps)
            self.mlp = TinyGPTMLP(config)
        self.dropout = nn.Dropout(config.residual_dropout)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        stream = self._add(hidden_states, self.attention_norm, lambda inputs: self.self_attn(inputs, **kwargs)[0])
        return self._add(stream, self.mlp_norm, self.mlp) if hasattr(self, "mlp") else stream

    def _add(self, stream: Tensor, norm: nn.Module, layer: Any) -> Tensor:
        if self.norm_first:
            return stream + self.dropout(layer(norm(stream)))
        return norm(stream + self.dropout(layer(stream)))


class TinyGPTPreTrainedModel(TinyGPTHubMixin):
    config: TinyGPTConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _no_split_modules = ["TinyGPTBlock"]
    _can_record_outputs = {"hidden_states": TinyGPTBlock, "attentions": TinyGPTAttention}

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # Also runs on loading, which leaves unsaved buffers unfilled. `init` skips whatever the checkpoint set.
        if isinstance(module, TinyGPTSinusoids):
            init.copy_(module.weight, module.initial_table())
        elif isinstance(module, nn.Linear) and hasattr(module, "writes_residual") and self.config.scale_residual_init:
            init.normal_(module.weight, std=self.config.initializer_range / (2 * self.config.num_hidden_layers) ** 0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        else:
            super()._init_weights(module)
        # Scaled embeddings dominate the stream, so a tied head would predict its own input. Mixed signs cancel that.
        if hasattr(module, "feeds_tied_head") and self.config.embedding_scale > 1:
            init.copy_(weight := module.get_parameter("weight"), 1 - 2 * (torch.arange(len(weight)) % 2))


class TinyGPTModel(TinyGPTPreTrainedModel):
    """The decoder without a head: token ids to hidden states."""

    def __init__(self, config: TinyGPTConfig) -> None:
        config.check_switches()  # again, because assignments and `from_pretrained` overrides skip the constructor
        super().__init__(config)
        positions = config.position_embedding_type
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions: nn.Module | None = None
        if positions == "learned":
            self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        elif positions == "sinusoidal":
            self.embed_positions = TinyGPTSinusoids(config)
        self.rotary_emb = TinyGPTSinusoids(config) if positions == "rotary" else None
        if config.embedding_norm:  # otherwise absent, since nnterp takes this name for the final norm
            self.embedding_norm = make_norm(config, config.rms_norm_eps)
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(TinyGPTBlock(config, index) for index in range(config.num_hidden_layers))
        self.norm = make_norm(config, config.final_norm_eps) if config.final_norm else nn.Identity()
        if hasattr(self.norm, "weight") and config.tie_word_embeddings:
            vars(self.norm)["feeds_tied_head"] = True  # read by `_init_weights`
        self.gradient_checkpointing = False
        self.post_init()

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds.")
        if kwargs.get("head_mask") is not None:
            raise ValueError("Transformers 5 has no head_mask. To ablate a head, zero its columns of o_proj.weight.")
        if inputs_embeds is None:
            inputs_embeds = self.embed_tokens(input_ids)

        # Built before a new cache is: packed documents are told apart only when there is none.
        documents = packed_documents(attention_mask, position_ids) if cache is None else None
        mask = create_causal_mask(
            config=self.config,
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask,
            cache=cache,
            position_ids=position_ids,
            and_mask_function=None if documents is None else packed_sequence_mask_function(documents),
        )
        position_ids = self._positions(inputs_embeds, attention_mask, position_ids, cache)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        hidden_states = self.decode(inputs_embeds, position_ids, mask, cache, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=hidden_states, cache=cache)

    def decode(self, inputs_embeds: Tensor, position_ids: Tensor, mask: Any, cache: Any, **kwargs: Any) -> Tensor:
        """Embeddings to final hidden states. The fast loop calls this and not `forward`, so all arithmetic is here."""
        hidden_states = inputs_embeds * self.config.embedding_scale  # (B, T, C)
        if self.embed_positions is not None:
            hidden_states = hidden_states + self.embed_positions(position_ids).to(hidden_states.device)
        rotation = None if self.rotary_emb is None else self.rotary_emb(position_ids.unsqueeze(1)).unbind()
        hidden_states = self.embedding_norm(hidden_states) if self.config.embedding_norm else hidden_states
        hidden_states = self.dropout(hidden_states)
        # Early-exit decoding drafts with fewer layers by lowering the config's count.
        for layer in list(self.layers)[: self.config.num_hidden_layers]:
            hidden_states = layer(hidden_states, attention_mask=mask, rotation=rotation, cache=cache, **kwargs)
        return self.norm(hidden_states)

    def _positions(
        self, inputs_embeds: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, cache: Cache | None
    ) -> Tensor:
        """Each new token's position, checked against the window. Padding takes up no positions."""
        length, window = inputs_embeds.shape[1], self.config.max_position_embeddings
        if length == 0:
            raise ValueError("The input has no tokens. Give at least one.")
        if position_ids is None:
            cached = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(length, device=inputs_embeds.device).unsqueeze(0) + cached  # (1, T)
            if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
                position_ids = positions_from_mask(attention_mask)[:, position_ids[0]]  # (B, T)
        # A traced graph cannot branch on values; there the table lookup itself fails.
        if not is_tracing(position_ids) and (needed := int(position_ids.max()) + 1) > window:
            raise ValueError(
                f"The input needs {needed} positions, but this model's window is {window} tokens "
                f"(max_position_embeddings). Keep the last {window} tokens. "
                "`generate` does that for you, except with guidance or a chunked prefill."
            )
        return position_ids


class TinyGPTForCausalLM(TinyGPTPreTrainedModel, TinyGPTGenerationMixin):
    """The decoder with a next-token head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__(config)
        self.model = TinyGPTModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, config.lm_head_bias)
        self.post_init()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Final hidden states to logits. `forward`, the fast loop, compiled code and ONNX all go through this."""
        return self.lm_head(hidden_states)

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inputs = (input_ids, attention_mask, position_ids, cache, inputs_embeds)
        outputs = self.model(*inputs, use_cache=use_cache, return_dict=True, **kwargs)
        logits = self.compute_logits(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))  # (B, T, V)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        recorded = {"hidden_states": outputs.hidden_states, "attentions": outputs.attentions}
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=outputs.cache, **recorded)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        """Resize as usual, and keep `generate` from producing the rows that `pad_to_multiple_of` adds."""
        settings, old_rows = self.generation_config, self.config.vocab_size
        embeddings = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)

        suppressed = set(settings.suppress_tokens or ())
        old_tokens = old_rows
        while old_tokens - 1 in suppressed and old_tokens - 1 != settings.pad_token_id:  # an earlier call's padding
            old_tokens -= 1
        tokens = new_num_tokens or old_tokens
        kept = sorted(i for i in suppressed if i < min(old_tokens, tokens))
        settings.suppress_tokens = [*kept, *range(tokens, self.config.vocab_size)] or None
        for holder in (self.config, settings):
            for name in TOKEN_ID_FIELDS:
                if not self.config.holds_token(getattr(holder, name)):
                    setattr(holder, name, None)
        return embeddings


class TinyGPTClassifier(TinyGPTPreTrainedModel):
    """What the two classification heads share. Transformers' generic heads cannot be built as remote code."""

    _keys_to_ignore_on_load_unexpected = ["lm_head"]
    per_token: bool

    def __init__(self, config: TinyGPTConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels or 0
        self.model = TinyGPTModel(config)
        self.dropout = nn.Dropout(config.classifier_dropout) if self.per_token else nn.Identity()
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=self.per_token)
        self.post_init()

    @deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast | TokenClassifierOutput:
        inputs = (input_ids, attention_mask, position_ids, cache, inputs_embeds)
        outputs = self.model(*inputs, use_cache=use_cache, return_dict=True, **kwargs)
        logits = self.score(self.dropout(outputs.last_hidden_state))  # (B, T, labels)
        recorded = {"hidden_states": outputs.hidden_states, "attentions": outputs.attentions}
        if self.per_token:
            loss = None if labels is None else self.loss_function(logits, labels, self.config, **kwargs)
            return TokenClassifierOutput(loss=loss, logits=logits, **recorded)
        logits = self._at_last_token(logits, input_ids, attention_mask)
        loss = None if labels is None else self._row_loss(logits, labels, kwargs.get("num_items_in_batch"))
        return SequenceClassifierOutputWithPast(loss=loss, logits=logits, cache=outputs.cache, **recorded)

    def _at_last_token(self, scores: Tensor, input_ids: Tensor | None, attention_mask: Tensor | None) -> Tensor:
        length = scores.shape[1]
        if attention_mask is not None and attention_mask.ndim == 2:
            real = attention_mask[:, -length:] != 0
        elif input_ids is not None and self.config.pad_token_id is not None:
            real = input_ids != self.config.pad_token_id
        else:
            return scores[:, -1]
        last = (real.to(scores.device) * torch.arange(length, device=scores.device)).argmax(dim=1)
        return scores[torch.arange(len(scores), device=scores.device), last]  # (B, labels)

    def _row_loss(self, logits: Tensor, labels: Tensor, items: Tensor | int | None) -> Any:
        """`items` counts the labels of all the batches that Trainer accumulates into one step."""
        loss = self.loss_function(
            labels=labels, pooled_logits=logits.float(), config=self.config, num_items_in_batch=items
        )
        if items is None or self.config.problem_type == "single_label_classification":
            return loss
        return loss * labels.numel() / items  # Transformers' other two losses ignore the count


class TinyGPTForSequenceClassification(TinyGPTClassifier):
    """The decoder with a head on each row's last token, for classes, several labels at once, or regression."""

    per_token = False


class TinyGPTForTokenClassification(TinyGPTClassifier):
    """The decoder with a head on every token, which sees only the tokens up to it."""

    per_token = True


for _class, _names in (
    (TinyGPTModel, modeling_auto.MODEL_MAPPING_NAMES),
    (TinyGPTForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (TinyGPTForSequenceClassification, modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    (TinyGPTForTokenClassification, modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
):
    # Makes `save_pretrained` copy this file and its siblings, however the class was imported.
    _class.register_for_auto_class("AutoModel" + _class.__name__.removeprefix("TinyGPT").removeprefix("Model"))
    # Trainer tells a model's task by these tables. With label smoothing it would otherwise not shift the labels.
    _names[TinyGPTConfig.model_type] = _class.__name__
