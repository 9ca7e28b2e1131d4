import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.state import AcceleratorState, GradientState
from transformers import AutoModelForCausalLM, set_seed

from hf_tinygpt import MuonAdamW
from support import PRESETS, assert_same_weights, padded, random_ids, tiny_model

VARIANTS = {preset: {"preset": preset} for preset in PRESETS} | {"sines": {"position_embedding_type": "sinusoidal"}}


@pytest.fixture(params=VARIANTS)
def saved(request, tmp_path):
    model = tiny_model(**VARIANTS[request.param], pad_token_id=0)
    model.save_pretrained(tmp_path / "model")
    return model, tmp_path / "model"


def outputs(model):
    ids, mask = (each.to("cpu") for each in padded([random_ids(4), random_ids(11, seed=2)]))
    if model.device.type != "meta":
        ids, mask = ids.to(model.device), mask.to(model.device)
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=30)  # past the window
    return model(ids, attention_mask=mask).logits[mask.bool()].cpu(), tokens.cpu()


@pytest.mark.parametrize("placement", ["auto", "little memory", "all on disk", "blocks on disk", "cpu_offload"])
def test_any_placement_agrees_with_the_plain_model(placement, saved, tmp_path):
    plain, folder = saved
    parts = {f"model.{name}": "cpu" for name, _ in plain.model.named_children()} | {"lm_head": "cpu"}
    options = {
        "auto": {"device_map": "auto"},
        "little memory": {"device_map": "auto", "max_memory": {"cpu": int(0.8 * plain.get_memory_footprint())}},
        "all on disk": {"device_map": dict.fromkeys(parts, "disk") | {"model.dropout": "cpu"}},
        "blocks on disk": {"device_map": parts | {"model.layers": "disk"}},
        "cpu_offload": {},
    }[placement]
    model = AutoModelForCausalLM.from_pretrained(folder, offload_folder=tmp_path / "offload", **options)
    if placement == "cpu_offload":
        cpu_offload(model, execution_device="cpu", offload_buffers=True)
    assert any(parameter.is_meta for parameter in model.parameters()) == (placement != "auto")
    torch.testing.assert_close(outputs(model), outputs(plain))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.04), (torch.float16, 0.005)])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_half_precision_agrees_with_the_plain_model(dtype, tolerance, attention, saved):
    plain, folder = saved
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=attention)
    (logits, tokens), (expected, _) = outputs(model), outputs(plain)
    assert logits.dtype == dtype
    assert (logits.float() - expected).norm() < tolerance * expected.norm()
    # Rounding may flip a near tie, so each token is checked to be all but the plain model's first choice.
    row = tokens[1]
    for end in range(11, len(row)):
        scores = plain(row[None, max(0, end - 32) : end]).logits[0, -1]
        assert scores.max() - scores[row[end]] <= 4 * tolerance * scores.std()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_plain_loop_resumes_exactly_with_mixed_precision_accumulation_and_checkpointing(preset, tmp_path):
    def run(batches, load=None, save=None):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        set_seed(0)
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
        model = tiny_model(preset).train()
        model.activation_checkpointing_enable()
        model, optimizer = accelerator.prepare(model, MuonAdamW(model))
        if load:
            accelerator.load_state(load)
        for ids in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(ids, labels=ids).loss)
                optimizer.step()
                optimizer.zero_grad()
        if save:
            accelerator.save_state(save)
        return accelerator.unwrap_model(model).eval()

    batches = random_ids(1, 4, 16).expand(8, -1, -1)
    straight = run(batches)
    run(batches[:4], save=tmp_path)
    assert_same_weights(run(batches[4:], load=tmp_path), straight)
    assert straight(batches[0], labels=batches[0]).loss < tiny_model(preset)(batches[0], labels=batches[0]).loss
    AcceleratorState._reset_state(reset_partial_state=True)
