import pytest
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForTokenClassification,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from hf_tinygpt import TinyGPTForCausalLM, TinyGPTForSequenceClassification, TinyGPTForTokenClassification
from support import NO_DROPOUT, PRESETS, assert_same_weights, language_rows, tiny_model, word_tokenizer

TOKENIZER = word_tokenizer()
PAD_LANGUAGE = DataCollatorForLanguageModeling(TOKENIZER, mlm=False)
PAD_ROWS = DataCollatorWithPadding(TOKENIZER)
TASKS = {
    "language": (TinyGPTForCausalLM, 2, PAD_LANGUAGE, None),
    "classes": (TinyGPTForSequenceClassification, 3, PAD_ROWS, lambda ids: ids[0] % 3),
    "several labels": (TinyGPTForSequenceClassification, 3, PAD_ROWS, lambda ids: [float(i % 2) for i in ids[:3]]),
    "regression": (TinyGPTForSequenceClassification, 1, PAD_ROWS, lambda ids: ids[0] / 60),
    "tokens": (
        TinyGPTForTokenClassification,
        3,
        DataCollatorForTokenClassification(TOKENIZER),
        lambda ids: [i % 3 for i in ids],
    ),
}


def trainer_for(model, folder, rows=None, collator=PAD_LANGUAGE, **arguments):
    settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **settings | arguments)
    return Trainer(model, arguments, train_dataset=rows or language_rows(16), data_collator=collator)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("task", TASKS)
def test_accumulating_small_batches_equals_one_large_batch(task, preset, tmp_path):
    model_class, labels, collator, label = TASKS[task]
    rows = [row | ({"labels": label(row["input_ids"])} if label else {}) for row in language_rows(16)]
    models = [tiny_model(preset, model_class=model_class, num_labels=labels, **NO_DROPOUT) for _ in range(3)]
    losses = [
        trainer_for(
            model, tmp_path, rows, collator, per_device_train_batch_size=size, gradient_accumulation_steps=8 // size
        )
        .train()
        .training_loss
        for model, size in zip(models, (8, 2), strict=False)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_same_weights(models[0], models[1], atol=1e-4)
    assert (models[0].model.embed_tokens.weight - models[2].model.embed_tokens.weight).abs().max() > 1e-3


@pytest.mark.parametrize("preset", PRESETS)
def test_resumed_equals_straight_with_mixed_precision_accumulation_and_checkpointing(preset, tmp_path):
    def run(**resume):
        model = tiny_model(preset)
        model.activation_checkpointing_enable()
        settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "bf16": True}
        trainer_for(model, tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, **settings).train(
            **resume
        )
        return model

    assert_same_weights(run(), run(resume_from_checkpoint=tmp_path / "checkpoint-2"))


def test_label_smoothing_still_predicts_the_next_token(tmp_path):
    plain, smoothed = (trainer_for(tiny_model(), tmp_path, label_smoothing_factor=e).train() for e in (0, 1e-6))
    assert smoothed.training_loss == pytest.approx(plain.training_loss, rel=1e-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_packing_with_the_flattening_collator_equals_padding(preset, tmp_path):
    models = [tiny_model(preset, **NO_DROPOUT) for _ in range(2)]
    for model, collator in zip(models, (PAD_LANGUAGE, DataCollatorWithFlattening()), strict=True):
        trainer_for(model, tmp_path, collator=collator).train()
    assert_same_weights(*models, atol=1e-5)


def test_evaluation_returns_logits_alone(tmp_path):
    rows = [row | {"labels": 1} for row in language_rows(5)]
    model = tiny_model(model_class=TinyGPTForSequenceClassification)
    assert trainer_for(model, tmp_path, rows, PAD_ROWS).predict(rows).predictions.shape == (5, 2)
