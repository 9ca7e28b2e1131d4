"""PEFT, TRL and lm-eval, for every preset."""

import json
import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from hf_tinygpt import TinyGPTForSequenceClassification
from support import NO_DROPOUT, PRESETS, assert_same_weights, random_ids, tiny_model, word_tokenizer

pytestmark = pytest.mark.parametrize("preset", PRESETS)
TRL = {"max_steps": 3, "learning_rate": 0.01, "max_length": 32, "use_cpu": True, "bf16": False, "logging_steps": 1}


def words(ids):
    return " ".join(f"w{number}" for number in ids.tolist())


@pytest.fixture
def folder(preset, tmp_path):
    tiny_model(preset, pad_token_id=0, eos_token_id=1, **NO_DROPOUT).save_pretrained(tmp_path / "model")
    word_tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def test_lora_trains_saves_loads_and_merges(folder, tmp_path):
    from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

    ids, base = random_ids(4, 12), AutoModelForCausalLM.from_pretrained(folder)
    before = base(ids, labels=ids)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(5):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    after = model.eval()(ids, labels=ids)
    assert after.loss < before.loss
    with model.disable_adapter():
        assert torch.equal(model(ids).logits, before.logits)

    model.save_pretrained(tmp_path / "adapter")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(loaded(ids).logits, after.logits)
    tokens = loaded.generate(ids, max_new_tokens=30)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, after.logits, atol=1e-4, rtol=0)
    assert torch.equal(merged.generate(ids, max_new_tokens=30), tokens)


def test_lora_for_classification_saves_the_head(preset, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    def base():
        return tiny_model(preset, model_class=TinyGPTForSequenceClassification)

    ids, model = random_ids(4, 12), get_peft_model(base(), LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    model(ids, labels=ids[:, 0] % 2).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(PeftModel.from_pretrained(base(), tmp_path)(ids).logits, model.eval()(ids).logits)


def test_sft_has_the_models_own_loss_in_memory_by_path_and_packed(folder, tmp_path):
    from trl import SFTConfig, SFTTrainer

    rows = random_ids(8, 7)
    ended = torch.nn.functional.pad(rows, (0, 1), value=1)
    expected = AutoModelForCausalLM.from_pretrained(folder)(ended, labels=ended).loss.item()
    dataset, models = Dataset.from_dict({"text": [words(row) for row in rows]}), []
    for model, packing in [(AutoModelForCausalLM.from_pretrained(folder), False), (folder, False), (folder, True)]:
        arguments = SFTConfig(tmp_path / "sft", packing=packing, pad_to_multiple_of=None, save_strategy="no", **TRL)
        trainer = SFTTrainer(model, arguments, train_dataset=dataset)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
        assert losses[0] == pytest.approx(expected, rel=1e-4)
        assert losses[2] < losses[0]
        models.append(trainer.model)
    assert_same_weights(*models[:2])


def test_dpo_learns_the_preference_in_memory_and_by_path(folder, tmp_path):
    from trl import DPOConfig, DPOTrainer

    columns = zip(("prompt", "chosen", "rejected"), random_ids(3, 8, 5), strict=True)
    dataset, models = Dataset.from_dict({name: [" " + words(row) for row in rows] for name, rows in columns}), []
    in_memory = [AutoModelForCausalLM.from_pretrained(folder) for _ in range(2)]
    for model, reference in [in_memory, (folder, None)]:
        trainer = DPOTrainer(
            model, reference, DPOConfig(tmp_path / "dpo", save_strategy="no", **TRL), train_dataset=dataset
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
        assert losses[0] == pytest.approx(math.log(2), rel=1e-4)  # the policy starts as its reference
        assert losses[2] < 0.9 * losses[0]
        models.append(trainer.model)
    assert_same_weights(*models)


def test_lm_eval_scores_and_generates_on_a_local_task(folder, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, prompts = AutoModelForCausalLM.from_pretrained(folder), random_ids(6, 5)
    scores = model(prompts).logits[:, -1, 3:]
    best, worst = scores.argmax(-1) + 3, scores.argmin(-1) + 3
    continued = model.generate(prompts, max_new_tokens=4, do_sample=False)[:, 5:]
    answers = word_tokenizer().batch_decode(continued, skip_special_tokens=True)
    records = [
        {"prompt": words(prompt), "choices": [f"w{bad}", f"w{good}"], "answer": answer}
        for prompt, good, bad, answer in zip(prompts, best, worst, answers, strict=True)
    ]
    (file := tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, records)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(file), "cache_dir": str(tmp_path / "cache")}}
    data |= {"test_split": "train", "doc_to_text": "prompt"}
    tasks = [
        data | {"task": "pick", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 1},
        data | {"task": "write", "doc_to_target": "answer", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4}},
    ]
    tasks[0]["metric_list"], tasks[1]["metric_list"] = [{"metric": "acc"}], [{"metric": "exact_match"}]
    harness = HFLM(folder, device="cpu", batch_size=3)
    results = lm_eval.simple_evaluate(
        harness, tasks=tasks, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0
    )
    assert harness.max_length == 32
    assert (results["results"]["pick"]["acc,none"], results["results"]["write"]["exact_match,none"]) == (1, 1)
