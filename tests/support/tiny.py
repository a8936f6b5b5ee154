"""A tiny random Qwen3 target, with a byte tokenizer, and a drafter in the published format.

The target leans on its last token, so its greedy text falls into long cycles that lookup can
copy, while the context still moves every logit. The drafter's Markov head holds the target's
bigram logits, so that its blocks are accepted in part.
"""

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

VOCAB, WIDTH, CONTEXT = 258, 64, 1024
END, MASK = 256, 257
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: "


def _model(layers, head_size, width=WIDTH):
    config = Qwen3Config(
        vocab_size=VOCAB,
        hidden_size=width,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=head_size,
        max_position_embeddings=CONTEXT,
        initializer_range=0.05,
        tie_word_embeddings=False,
        eos_token_id=END,
    )
    return Qwen3ForCausalLM(config).eval()


def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<mask>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE
    )


@torch.no_grad()
def random_target(head_size, width=WIDTH):
    torch.manual_seed(0)
    tokenizer, target = _tokenizer(), _model(3, head_size, width)
    target.model.embed_tokens.weight.normal_(0, 1.0)
    target.lm_head.weight.normal_(0, 0.4)
    # It writes printable ASCII only, so that its text can be compared as well as its ids.
    printable = tokenizer.encode(bytes(range(32, 127)).decode())
    target.lm_head.weight[[i for i in range(VOCAB) if i not in printable]] = 0
    return tokenizer, target


def build(folder, head_size=16):
    tokenizer, target = random_target(head_size)
    target.save_pretrained(folder / "target")
    tokenizer.save_pretrained(folder / "target")
    save_drafter(folder, target)


@torch.no_grad()
def save_drafter(folder, target):
    width = target.config.hidden_size
    drafter = _model(1, target.config.head_dim, width)
    weights = drafter.model.state_dict()
    del weights["embed_tokens.weight"]
    bigrams = target(torch.arange(VOCAB)[:, None]).logits[:, 0]
    weights |= {
        "norm.weight": torch.full((width,), 0.1),
        "hidden_norm.weight": torch.ones(width),
        "fc.weight": torch.randn(width, 2 * width) / 10,
        "markov_head.markov_w1.weight": torch.eye(VOCAB),
        "markov_head.markov_w2.weight": bigrams.T.contiguous(),
        "confidence_head.proj.weight": torch.randn(1, width + VOCAB),
        "confidence_head.proj.bias": torch.ones(1),
    }
    drafter.config.update(
        {
            "architectures": ["Qwen3DSparkModel"],
            "dtype": "float32",
            "block_size": 7,
            "mask_token_id": MASK,
            "target_layer_ids": [0, 1],
            "num_target_layers": 3,
            "markov_rank": VOCAB,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        }
    )
    drafter.config.save_pretrained(folder / "drafter")
    save_file(weights, folder / "drafter" / "model.safetensors")
