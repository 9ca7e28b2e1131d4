"""Our classes under Transformers' common tests. `make conformance` fetches those, and runs this file."""

import unittest

import torch
from upstream.generation.test_utils import GenerationTesterMixin
from upstream.test_configuration_common import ConfigTester
from upstream.test_modeling_common import ModelTesterMixin

from hf_tinygpt import (
    TinyGPTConfig,
    TinyGPTForCausalLM,
    TinyGPTForSequenceClassification,
    TinyGPTForTokenClassification,
    TinyGPTModel,
)


class Sizes:
    """What the common tests call a model tester."""

    batch_size, seq_length, hidden_size, num_hidden_layers, num_attention_heads, vocab_size = 5, 7, 32, 2, 2, 99
    is_training = True

    def __init__(self, preset):
        self.preset = preset

    def get_config(self):
        names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
        sizes = {name: getattr(self, name) for name in names}
        return TinyGPTConfig.from_preset(self.preset, **sizes, max_position_embeddings=64, pad_token_id=0)

    def prepare_config_and_inputs_for_common(self):
        ids = torch.randint(1, self.vocab_size, (self.batch_size, self.seq_length))
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(diagonal=2)}


class Common(ModelTesterMixin, GenerationTesterMixin):
    all_model_classes = (
        TinyGPTModel,
        TinyGPTForCausalLM,
        TinyGPTForSequenceClassification,
        TinyGPTForTokenClassification,
    )

    test_can_init_all_missing_weights_before_2023 = True  # or it would look for a copyright year in our file

    def setUp(self):
        if "rope_scaling" in self.id():
            self.skipTest("Positions are not scaled: past its window, the model slides the window")
        torch.manual_seed(0)
        self.model_tester = Sizes(self.preset)

    def test_config(self):
        ConfigTester(self, config_class=TinyGPTConfig, hidden_size=32).run_common_tests()


class TestModern(Common, unittest.TestCase):
    preset = "modern"


class TestGPT2(Common, unittest.TestCase):
    preset = "gpt2"


class TestLecture(Common, unittest.TestCase):
    preset = "lecture"


class TestLectureTied(Common, unittest.TestCase):
    preset = "lecture-tied"


class TestFemto(Common, unittest.TestCase):
    preset = "femto"
