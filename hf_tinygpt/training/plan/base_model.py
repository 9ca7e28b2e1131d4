"""The model that `--base` fine-tunes, with the tokens that the new text needs."""

import contextlib
import dataclasses
import math
from pathlib import Path

import torch
import xxhash
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.encoding import check_lossless, lost_characters
from ...data.split.text import Split
from ...data.store import Text
from ...data.tokenizer import BYTE_TOKEN, END_OF_TEXT, embedding_rows, start_token_id
from ...data.words import add_symbols, is_word_tokenizer
from ...inference.loading import check_causal, check_ids_fit, end_token_ids, open_model, vocabulary_size, window_size
from ...model.configuration_tinygpt import TinyGPTConfig, vocabulary_digest
from ...publishing.card import is_local
from ...runtime.errors import InputError
from ...runtime.terminal import first_few, logging_errors_only, say
from ...storage.reading import read_record
from ..budget import Clock
from ..options import DEFAULT_RANK, TrainOptions
from ..step.memory import check_memory
from ..step.processes import Processes
from ..tokens.prepare import Tokens
from .model_config import is_modern
from .sizing import (
    ADAMW_MAX_GRAD_NORM,
    SAMPLE_TEMPERATURE,
    SMALLEST_BATCH,
    SMALLEST_CONTEXT,
    STEPS_PER_EPOCH,
    Compute,
    Plan,
    Shape,
    adapt_shape,
)

SCORED_BYTES_X_PARAMETERS, LEAST_SCORED_BYTES = 2 * 10**12, 4000  # 24 kB for distilgpt2: a few seconds on two cores

# Tuned on distilgpt2 and on a 0.7M Shakespeare model, with TinyStories and with instruction data.
LR_AT_GPT2_WIDTH, GPT2_WIDTH, LR_POWER = 2e-4, 768, 1.3  # narrower models take larger steps
MAX_LR = 3e-3
LORA_LR_RATIO = 5
STEP_TOKENS = 512
LONGEST_WINDOW = 256  # of text; longer ones cost more and teach a short run nothing more
MAX_EPOCHS = 3  # in a timed run; six scored worse
MIN_PLANNED_STEPS = 40
# For a model that `train` made. Tuned on a Shakespeare model, with TinyStories, instruction data and its own text.
MUON_LR, MUON_WEIGHT_DECAY, MUON_STEP_TOKENS, MUON_EPOCHS = 0.012, 0.2, 1024, 6
FAMILIAR, FAMILIAR_TOKENS = 1.15, 2048  # times the loss on its own validation text, measured on so many tokens


def _digest(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> str:
    """A hash of the weights and the vocabulary. The commit would not do, since an edit of the card changes it too."""
    digest = xxhash.xxh3_64(str(vocabulary_digest(tokenizer.get_vocab())).encode())
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _adamw_lr(width: int, is_lora: bool) -> float:
    lr = min(MAX_LR, LR_AT_GPT2_WIDTH * (GPT2_WIDTH / width) ** LR_POWER)
    return float(f"{lr * (LORA_LR_RATIO if is_lora else 1):.1g}")


class BaseModel:
    """A trained model to go on from. It has the same methods as `NewModel`."""

    def __init__(self, name: str, options: TrainOptions, clock: Clock) -> None:
        with contextlib.nullcontext() if is_local(name) else clock.paused():  # a download is not training
            self.model, self.tokenizer = open_model(name, None, "cpu")  # which loads in float32, as training needs
        self.name, self.window, self.old_rows = name, window_size(self.model), embedding_rows(self.tokenizer)
        self.record = read_record(Path(name).expanduser()) if is_local(name) else {}
        self.is_used, self.digest = False, None if is_local(name) else _digest(self.model, self.tokenizer)
        self.rows_seed: int | None = None  # of the added embedding rows
        check_ids_fit(self.model, self.old_rows - 1)
        if options.context and options.context > self.window:
            raise InputError(f"--context is {options.context}, and the base model's window is {self.window}. Lower it.")
        if self.window > 1:
            check_causal(self.model)

    def make_tokenizer(
        self, split: Split, options: TrainOptions, compute: Compute | None
    ) -> tuple[PreTrainedTokenizerBase, None]:
        """The base's own, with an end-of-text token if it has none, and a token for each character that has none."""
        tokenizer, sides, known = self.tokenizer, (split.training, split.validation), set(self.tokenizer.get_vocab())
        if is_word_tokenizer(tokenizer):
            add_symbols(tokenizer, *sides)
        else:
            lost = [character for side in sides for character in lost_characters(tokenizer, side)]
            characters = sorted({*lost, *self._spelt_in_bytes(split.training)})
            tokenizer.add_tokens([AddedToken(character, normalized=False) for character in characters])
        if tokenizer.eos_token is None:
            tokenizer.add_special_tokens({"eos_token": END_OF_TEXT})
        check_lossless(tokenizer, split.training)
        check_lossless(tokenizer, split.validation)

        if new_rows := embedding_rows(tokenizer) - self.old_rows:
            added = sorted(set(tokenizer.get_vocab()) - known, key=lambda token: (-len(token), token))
            say(f"Added {new_rows:,} embedding rows, for tokens that the base lacks: {first_few(added)}")
        self._add_rows(options.seed)
        return tokenizer, None

    def scorable_bytes(self) -> int:
        """By the base's size and never by the clock, so that runs on the same data are scored on the same text."""
        return max(LEAST_SCORED_BYTES, SCORED_BYTES_X_PARAMETERS // self.model.num_parameters())

    def choose_sizes(self, tokens: Tokens, options: TrainOptions, compute: Compute | None) -> Plan:
        is_muon = self._optimizer(options) == "muon"
        shape = self._muon_shape(tokens, options) if is_muon else self._adamw_shape(tokens, options)
        epochs, step_tokens = MUON_EPOCHS if is_muon else MAX_EPOCHS, shape.batch_size * shape.context
        max_steps = options.steps or max(MIN_PLANNED_STEPS, math.ceil(epochs * tokens.count / step_tokens))
        expected = min(max_steps, compute.steps(shape, vocabulary_size(self.model))) if compute else max_steps
        if is_muon:
            lr, decay = self._muon_lr(tokens, shape.context, expected), MUON_WEIGHT_DECAY
        else:
            lr, decay = _adamw_lr(shape.width, options.lora), 0.0
        return Plan(
            context=shape.context,
            row_tokens=shape.context,
            batch_size=shape.batch_size,
            lr=options.lr or lr,
            weight_decay=decay if options.weight_decay is None else options.weight_decay,
            expected_steps=expected,
            max_steps=max_steps,
            optimizer="muon" if is_muon else "adamw",
            max_grad_norm=Plan.max_grad_norm if is_muon else ADAMW_MAX_GRAD_NORM,
        )

    def _optimizer(self, options: TrainOptions) -> str:
        """Muon for weights that Muon trained. A given --lr is AdamW's, which is twenty times lower."""
        config, is_ours = self.model.config, False
        if isinstance(config, TinyGPTConfig):
            trained = self.record.get("options", {})
            has_our_graph = config.hidden_act == TinyGPTConfig.hidden_act and is_modern("modern", vars(config))
            is_ours = has_our_graph or "preset" in trained or trained.get("optimizer") == "muon"
        return options.optimizer or ("muon" if is_ours and not (options.lora or options.lr) else "adamw")

    def _adamw_shape(self, tokens: Tokens, options: TrainOptions) -> Shape:
        sizes, count = self.model.config.get_text_config(), tokens.count
        step_tokens = min(STEP_TOKENS, max(count // STEPS_PER_EPOCH, SMALLEST_BATCH * SMALLEST_CONTEXT))
        context = options.context or int(min(self.window, LONGEST_WINDOW, step_tokens // 2, count))
        batch_size = options.batch_size or max(2, step_tokens // context)
        return Shape(sizes.num_hidden_layers, sizes.hidden_size, context, batch_size)

    def _muon_shape(self, tokens: Tokens, options: TrainOptions) -> Shape:
        """The context and the batch are fitted to the text as a new model's are."""
        sizes, context = self.model.config.get_text_config(), int(min(self.window, MUON_STEP_TOKENS // 2))
        shape = Shape(sizes.num_hidden_layers, sizes.hidden_size, context, MUON_STEP_TOKENS // context)
        return adapt_shape(shape, options, tokens.count, math.inf)

    def _muon_lr(self, tokens: Tokens, context: int, steps: int) -> float:
        """Lower for a short run on text like the base's own: it could not relearn what large updates would undo."""
        lr, own = MUON_LR, self.record.get("metrics", {})
        if "steps" in own and tokens.quick_score(self.model, context, FAMILIAR_TOKENS).loss < FAMILIAR * own["loss"]:
            lr *= min(1, max(0.1, 0.5 * math.sqrt(steps / own["steps"])))
        return float(f"{lr:.2g}")

    def complete(self, plan: Plan, tokens: Tokens, options: TrainOptions) -> Plan:
        return dataclasses.replace(
            plan,
            lora_rank=(options.lora_rank or DEFAULT_RANK) if options.lora else None,
            first_new_token=self.old_rows if embedding_rows(self.tokenizer) > self.old_rows else None,
        )

    def build(self, tokens: Tokens, plan: Plan, processes: Processes) -> PreTrainedModel:
        if self.is_used or self.rows_seed not in (None, plan.seed):  # these weights are another plan's
            self.model, _ = open_model(self.name, None, "cpu")
            self._add_rows(plan.seed)
        model, self.is_used = self.model, True
        check_memory(model.config, model.num_parameters(), plan, tokens.longest_row(plan), processes, loaded=True)
        model.loss_type = model.loss_type or "ForCausalLM"  # for GPT-2, Transformers would warn and then take this
        for token in (self.tokenizer.eos_token_id, tokens.end_of_reply):
            if token is not None:
                self._stop_at(token)
        self._complete_settings()
        return model

    def _spelt_in_bytes(self, text: Text) -> list[str]:
        """The characters that a `char` tokenizer lacks, and would spell as bytes."""
        tokenizer = self.tokenizer
        tokens = set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)
        longer = [token for token in tokens if len(token) > 1]
        return sorted(text.characters - tokens) if longer and all(map(BYTE_TOKEN.fullmatch, longer)) else []

    def _add_rows(self, seed: int) -> None:
        if embedding_rows(self.tokenizer) == self.old_rows:
            return
        self.rows_seed = seed
        torch.default_generator.manual_seed(seed)
        with logging_errors_only(PreTrainedModel.__module__):  # it explains at length how new rows start
            self.model.resize_token_embeddings(self.old_rows)  # spare rows were never trained, so they go first
            self.model.resize_token_embeddings(embedding_rows(self.tokenizer))
        settings = self.model.generation_config
        settings.suppress_tokens = [i for i in settings.suppress_tokens or () if i < self.old_rows] or None

    def _stop_at(self, token_id: int) -> None:
        for holder in (self.model.config, self.model.generation_config):
            ends = end_token_ids(holder)
            if token_id not in ends:
                holder.eos_token_id = [*ends, token_id] if ends else token_id

    def _complete_settings(self) -> None:
        settings, tokenizer = self.model.generation_config, self.tokenizer
        if settings.bos_token_id is None:
            settings.bos_token_id = start_token_id(tokenizer)
        if settings.pad_token_id is None:
            settings.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
        if not settings.do_sample:  # a small model that is greedy loops, and never reaches its end token
            settings.update(do_sample=True, temperature=SAMPLE_TEMPERATURE)
        vars(settings)["_from_model_config"] = False  # or loading would derive the settings from the config again
