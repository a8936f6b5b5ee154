"""The tiny model with a hand-set attention layer, so that a test can dictate what it writes.

It writes the token that lies PERIOD places back. Where that is a BLANK, its random layers write
what they like, by the whole context. Where it is a digit, the two are about evenly matched.
"""

import random
import string

import torch

from support.tiny import random_target, save_drafter

PERIOD, BLANK = 256, "~"
HEAD_SIZE = 32
OWN = 2 * HEAD_SIZE  # columns for a token's own code; as many more hold the copied token's
BIAS = OWN - 1  # a column that is positive in every embedding
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def prompt_for(text, seed=0):
    """A prompt whose answer starts with `text` and goes on with random letters."""
    room = PERIOD - len(text.replace("<end>", "$").encode())
    assert room >= 0
    return text + letters(room, seed)


def letters(count, seed=0):
    return "".join(random.Random(seed).choices(string.ascii_lowercase, k=count))


@torch.no_grad()
def build(folder):
    tokenizer, target = random_target(HEAD_SIZE, 2 * OWN)
    embeddings, head = target.model.embed_tokens.weight, target.lm_head.weight
    codes = torch.nn.functional.normalize(embeddings[:, :BIAS]) * BIAS**0.5
    strength = torch.ones(len(codes), 1)
    strength[tokenizer.encode(string.digits)], strength[tokenizer.encode(BLANK)] = 0.25, 0
    embeddings.zero_()
    embeddings[:, :OWN] = torch.cat([codes * strength, (OWN - BIAS * strength**2).sqrt()], dim=1)
    head[:, BIAS:] = 0
    head[:, OWN : OWN + BIAS] = codes / 2
    for layer in target.model.layers:
        layer.self_attn.q_norm.weight *= 3  # so that single tokens of the context matter
        layer.self_attn.o_proj.weight[OWN:] = layer.mlp.down_proj.weight[OWN:] = 0

    attention = target.model.layers[0].self_attn
    attention.o_proj.weight.zero_()
    save_drafter(folder, target)  # which so drafts what the random layers would write
    _look_back(attention, target.model.rotary_emb.inv_freq)
    tokenizer.chat_template = TEMPLATE
    target.save_pretrained(folder / "target")
    tokenizer.save_pretrained(folder / "target")


def _look_back(attention, frequencies):
    """All queries are alike, and all keys, so RoPE alone decides where they meet."""
    turn = frequencies * (PERIOD - 1)
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        projection.weight.zero_()
    attention.q_proj.weight[:, BIAS] = torch.cat([turn.cos(), -turn.sin()]).repeat(4)
    attention.k_proj.weight[:, BIAS] = torch.cat([turn * 0 + 1, turn * 0]).repeat(2)
    attention.q_norm.weight.fill_(100)
    attention.v_proj.weight[:BIAS, :BIAS] = torch.eye(BIAS) * 2**-0.5
    # The second and third heads read one half of the value each.
    attention.o_proj.weight[OWN:, HEAD_SIZE : 3 * HEAD_SIZE] = torch.eye(OWN)
