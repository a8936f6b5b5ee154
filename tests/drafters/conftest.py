import pytest
import torch
from transformers import (
    AutoTokenizer,
    Gemma4AssistantConfig,
    Gemma4AssistantForCausalLM,
    Gemma4ForCausalLM,
    Gemma4TextConfig,
)

from support.tiny import CONTEXT, END, VOCAB, WIDTH

SHAPE = {
    "vocab_size": VOCAB,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 16,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 48,
    "max_position_embeddings": CONTEXT,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "initializer_range": 0.2,
    "eos_token_id": END,
}


@pytest.fixture(scope="session")
def gemma(tiny, tmp_path_factory):
    """A folder with `target`, and with `gemma`: its MTP head, which reads a Gemma's KV."""
    folder = tmp_path_factory.mktemp("gemma")
    torch.manual_seed(0)
    target = Gemma4ForCausalLM(Gemma4TextConfig(hidden_size=WIDTH, **SHAPE))
    target.save_pretrained(folder / "target")
    AutoTokenizer.from_pretrained(tiny / "target").save_pretrained(folder / "target")
    text = Gemma4TextConfig(hidden_size=32, **SHAPE)
    config = Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH)
    Gemma4AssistantForCausalLM(config).save_pretrained(folder / "gemma")
    return folder
