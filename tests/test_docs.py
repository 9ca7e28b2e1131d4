import dataclasses
import re
import shutil

import pytest
import torch
from huggingface_hub import ModelCard

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from hf_tinygpt.runtime.options import flag
from hf_tinygpt.training.options import TrainOptions
from support import PRESETS, ROOT, need_tools

PAGES = [ROOT / "README.md", ROOT / "model_card.md", *sorted((ROOT / "docs").glob("*.md"))]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", read(page), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_python_examples_run(
    page, trained, book, instructions, hub, tmp_path, tmp_path_factory, monkeypatch, capsys
):
    if page.name == "interpretability.md":
        need_tools("transformer_lens", "nnsight", "nnterp", "sae_lens", "bertviz")
    shutil.copytree(trained.out, tmp_path / "run")
    for name in ("book.txt", "other.txt"):
        shutil.copy(book, tmp_path / name)
    shutil.copy(instructions, tmp_path)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in examples(page):
        source = tmp_path_factory.mktemp("example") / f"{page.stem}.py"  # nnsight reads its caller's file
        source.write_text(example, encoding="utf-8")
        exec(compile(example, source, "exec"), namespace)
        assert capsys.readouterr().out.strip() or "print(" not in example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", read(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_option_and_switch_is_documented():
    options = [flag(option.name) for option in dataclasses.fields(TrainOptions)]
    assert [option for option in options if f"`{option}" not in read("docs/training.md")] == []
    assert [name for name in TinyGPTConfig.__annotations__ if f"`{name}`" not in read("docs/model.md")] == []


def test_the_model_card_is_valid_and_its_sizes_are_true():
    card = ModelCard(read("model_card.md"))
    assert (card.data.library_name, card.data.pipeline_tag) == ("transformers", "text-generation")
    for preset in PRESETS:
        with torch.device("meta"):
            parameters = TinyGPTForCausalLM(TinyGPTConfig.from_preset(preset)).num_parameters()
        assert re.search(rf"^\| `{preset}` \|.*\| {parameters:,} \|$", card.text, flags=re.MULTILINE)
