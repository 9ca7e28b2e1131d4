import ast
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import hf_tinygpt
from hf_tinygpt import TinyGPTForSequenceClassification, TinyGPTForTokenClassification
from hf_tinygpt.storage.layout import CODE_FILES, OLD_CODE_FILES
from support import PRESETS, ROOT, prose, random_ids, run_python, tiny_model

CODE = {file.name for file in (ROOT / "hf_tinygpt" / "model").glob("*_tinygpt.py")}
WITHOUT_THE_PACKAGE = "import sys; sys.modules['hf_tinygpt'] = None; remote = True"
WITH_THE_PACKAGE = "import hf_tinygpt; remote = False"
RELOAD = """
import pathlib, torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM
ids = load_file("ids.safetensors")["ids"]
for folder in sorted(pathlib.Path({source!r}).iterdir()):
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=remote)
    assert type(model).__module__.startswith("transformers_modules") == remote
    backbone = AutoModel.from_pretrained(folder, trust_remote_code=remote)
    seen = dict(
        logits=model(ids).logits,
        through_backbone=model.lm_head(backbone(ids).last_hidden_state),
        tokens=model.generate(ids, max_new_tokens=20),
        weights=torch.cat([parameter.flatten() for parameter in model.parameters()]),
    )
    model.save_pretrained(pathlib.Path({target!r}, folder.name))
    save_file(seen, pathlib.Path({target!r}, folder.name + ".seen"))
"""


def test_new_processes_load_and_save_again_with_and_without_the_package(tmp_path):
    models = {preset: tiny_model(preset) for preset in PRESETS}
    models["sinusoidal"] = tiny_model(position_embedding_type="sinusoidal", norm_type="rms", gated_mlp=True)
    models["sinusoidal"].model.embed_positions.weight.mul_(0.7)
    models["bare"] = tiny_model(norm_type="none", position_embedding_type="none", intermediate_size=0)
    models["qk"] = tiny_model(qk_norm=True, head_dim=8, partial_rotary_factor=0.5)
    models["halves"] = tiny_model("lecture-tied")
    for parameter in models["halves"].parameters():
        parameter.data.fill_(0.5)
    ids = random_ids(2, 30)
    save_file({"ids": ids}, tmp_path / "ids.safetensors")
    for name, model in models.items():
        model.save_pretrained(tmp_path / "0" / name)

    for hop, setup in enumerate([WITHOUT_THE_PACKAGE, WITH_THE_PACKAGE, WITHOUT_THE_PACKAGE]):
        run_python("-c", setup + RELOAD.format(source=str(hop), target=str(hop + 1)), cwd=tmp_path)
        for name, model in models.items():
            seen_file = tmp_path / str(hop + 1) / f"{name}.seen"
            seen = {key: tensor.clone() for key, tensor in load_file(seen_file).items()}
            seen_file.rename(tmp_path / f"{hop}-{name}.seen")
            assert torch.equal(seen["weights"], torch.cat([parameter.flatten() for parameter in model.parameters()]))
            assert torch.equal(seen["logits"], model(ids).logits)
            assert torch.equal(seen["through_backbone"], seen["logits"])
            assert torch.equal(seen["tokens"], model.generate(ids, max_new_tokens=20))


def test_a_trained_folder_loads_where_the_package_is_missing(trained, tmp_path):
    script = f"""{WITHOUT_THE_PACKAGE}
from transformers import AutoTokenizer, pipeline
print(AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)("The king").input_ids)
generator = pipeline("text-generation", model=sys.argv[1], trust_remote_code=True, device="cpu")
print(generator("The king", max_new_tokens=60, do_sample=False)[0]["generated_text"], end="")
"""
    ids, text = run_python("-c", script, trained.out, cwd=tmp_path).split("\n", 1)
    assert json.loads(ids) == trained.tokenizer("The king").input_ids
    assert text == hf_tinygpt.generate(
        trained.out, "The king", max_new_tokens=60, temperature=0, device="cpu", no_healing=True
    )


@pytest.mark.parametrize("preset", ["lecture-tied", "modern"])
def test_trainer_saves_the_code_and_the_tie_survives(preset, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in random_ids(8, 10)]
    arguments = TrainingArguments(tmp_path, max_steps=2, save_steps=2, use_cpu=True)
    trainer = Trainer(tiny_model(preset), arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    for folder in (tmp_path / "checkpoint-2", tmp_path / "final"):
        assert {file.name for file in folder.iterdir()} >= CODE | {"model.safetensors"}
        model = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(model.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        model.resize_token_embeddings(80)
        assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_backbone_alone_saves_its_code(tmp_path):
    backbone, ids = tiny_model().model, random_ids(1, 9)
    backbone.save_pretrained(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} >= CODE
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(ids)[0], backbone(ids)[0])


def test_an_odd_head_size_saves(tmp_path):
    model, ids = tiny_model("lecture", hidden_size=22), random_ids(1, 9)
    model.save_pretrained(tmp_path)
    AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path / "again")
    assert model.config.head_dim == 5
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "again")(ids).logits, model(ids).logits)


def test_a_missing_bias_does_not_reset_its_weight(tmp_path):
    original = tiny_model()
    original.save_pretrained(tmp_path)
    mlp = AutoModelForCausalLM.from_pretrained(tmp_path, mlp_bias=True).model.layers[0].mlp
    assert torch.equal(mlp.down_proj.weight, original.model.layers[0].mlp.down_proj.weight)
    assert not mlp.down_proj.bias.any()


@pytest.mark.parametrize("name", sorted(CODE))
def test_the_shipped_code_imports_only_public_names_that_come_with_transformers(name):
    for node in ast.walk(ast.parse((ROOT / "hf_tinygpt" / "model" / name).read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert (node.level, f"{node.module}.py" in CODE) == (1, True)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', alias.name)}.{alias.name}".split(".")
                assert parts[0] in {"torch", "transformers", "huggingface_hub", "safetensors", *sys.stdlib_module_names}
                assert not any(part.startswith("_") for part in parts)


@pytest.mark.parametrize("version", ["4.57.1", "5.23.0"])
def test_an_older_transformers_gets_a_clear_error(version, tmp_path):
    (tmp_path / "transformers.py").write_text(f"__version__ = {version!r}")
    script = "try:\n import hf_tinygpt\nexcept ImportError as error:\n print(error)"
    assert f"needs Transformers 5.24 or later, but {version}" in run_python("-c", script, cwd=tmp_path)


@pytest.mark.parametrize("tokenizer_kind", ["bpe", "char"])
def test_folders_of_format_1_still_open_whole(tokenizer_kind):
    """These were written by the first release. Never regenerate them: add a new folder for a new format."""
    folder = Path(__file__).parent / "format-1" / tokenizer_kind
    expected = load_file(folder / "expected.safetensors")
    ids = AutoTokenizer.from_pretrained(folder)("The king sold Zoë's map 🙂\n", return_tensors="pt").input_ids
    assert torch.equal(ids, expected["input_ids"])
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, expected["logits"])


def test_the_saved_code_is_at_most_four_files_and_1200_lines(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    files = list(tmp_path.glob("*.py"))
    assert {file.name for file in files} == CODE == {*CODE_FILES} - {*OLD_CODE_FILES}
    assert len(files) <= 4
    assert sum(len(file.read_bytes().splitlines()) for file in files) <= 1200


def test_remote_code_has_both_heads_and_refills_its_cache_only_when_the_window_moves(tmp_path):
    ids, expected = random_ids(1, 20), {}
    models = {
        "CausalLM": tiny_model(window_step=8),
        "SequenceClassification": tiny_model(model_class=TinyGPTForSequenceClassification),
        "TokenClassification": tiny_model(model_class=TinyGPTForTokenClassification),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        expected[name] = model(ids).logits.tolist()
    script = f"""{WITHOUT_THE_PACKAGE}
import json, torch, transformers
ids, logits, read = torch.tensor({ids.tolist()}), {{}}, []
for name in {list(models)[::-1]}:
    model = getattr(transformers, "AutoModelFor" + name).from_pretrained(name, trust_remote_code=True)
    logits[name] = model(ids).logits.tolist()
model.model.embed_tokens.register_forward_pre_hook(lambda _, given: read.append(given[0].shape[1]))
print(json.dumps([logits, model.generate(ids, max_new_tokens=30).tolist(), read]))
"""
    logits, tokens, read = json.loads(run_python("-c", script, cwd=tmp_path))
    assert (logits, tokens) == (expected, models["CausalLM"].generate(ids, max_new_tokens=30).tolist())
    assert read == [20, *[1] * 12, 25, *[1] * 7, 25, *[1] * 7, 25]


def test_a_run_over_a_folder_with_older_code_files_removes_them(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "publishing" / "release-0.2.0", tmp_path / "run")
    for name in CODE_FILES:
        (folder / name).write_text("# from an earlier release", encoding="utf-8")
    hf_tinygpt.train(texts=[prose(3000)], out=folder, steps=1, overwrite=True)
    assert {file.name for file in folder.glob("*.py")} == CODE
