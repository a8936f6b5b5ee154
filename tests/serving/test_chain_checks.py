"""The host checks a whole chain for stops and against a grammar as it would each token alone."""

import random
from array import array
from functools import partialmethod
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sglang.srt.constrained.reasoner_grammar_backend import ReasonerGrammarObject
from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.utils.hf_transformers_utils import get_tokenizer

from hspark_patches.fixes import stops
from sglang_hspark.drafters.known import SMALL_MODEL
from sglang_hspark.worker.features.grammar import fill_masks

WORDS = ["a", " b", "ab", "\n", " 12", "$", ".", "é", "🙂", " stop"] * 9 + ["<|im_end|>"]
REGEXES = [r"ab$", r"^ b", r"\b12\b\$", r"b[$^]a", r"a\W\Z", r"a(?= b)", r"(?<!a)b\n", r"é.*\.\n"]
REGEXES += [r"\$\$|stop\.$", r"(?i)AB\d*\n", r"(?:a b)+é", r"\n.\n", r"(a)\1b", r"a\s*+\d\B"]


@pytest.fixture(scope="module")
def tokenizer():
    return get_tokenizer(SMALL_MODEL)


def request_of(tokenizer, **sampling):
    (params := SamplingParams(**sampling)).normalize(tokenizer)
    req = Req("a", "", array("q", [5]), params, vocab_size=len(tokenizer))
    req.tokenizer = tokenizer
    return req


def output_of(req, chains, aborted=False):
    """As the scheduler takes chains in."""
    for chain in chains:
        if len(chain) > 1 or aborted:
            req.to_finish = FINISH_ABORT() if aborted and chain is chains[-1] else None
            stops._cut_chains([chain], None, None, SimpleNamespace(reqs=[req]))
        req.output_ids.extend(chain)
        req.update_finish_state()
        if req.finished():
            return list(req.output_ids), req.finished_reason.to_json()
    return list(req.output_ids), None


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32))
def test_a_chain_is_cut_where_single_tokens_would_stop(tokenizer, seed):
    rng = random.Random(seed)
    ids = tokenizer.encode("".join(rng.choices(WORDS, k=60)))
    sampling = {
        "max_new_tokens": rng.randint(1, 200),
        "ignore_eos": rng.random() < 0.3,
        "stop": rng.sample(["stop.", "🙂a", "\n\n\n"], rng.randint(0, 1)),
        "stop_regex": rng.sample(REGEXES, rng.randint(0, 2)),
        "stop_token_ids": rng.sample(ids, rng.random() < 0.1),
    }
    tokens, reason = output_of(request_of(tokenizer, **sampling), [[token] for token in ids])
    size, aborted = rng.choice([3, 20, 256]), rng.random() < 0.5
    chains = [ids[first : first + size] for first in range(0, len(tokens), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Req, "tail_str", partialmethod(lambda *args, own=Req.tail_str: stops._tail(own, *args))
        )
        got = output_of(request_of(tokenizer, **sampling), chains, aborted)
    assert got == (tokens, reason or (FINISH_ABORT().to_json() if aborted else None))


def xgrammar(tokenizer):
    from sglang.srt.constrained.xgrammar_backend import XGrammarGrammarBackend

    return XGrammarGrammarBackend(tokenizer, len(tokenizer), [tokenizer.eos_token_id])


def llguidance(tokenizer):
    from sglang.srt.constrained.llguidance_backend import GuidanceBackend

    return GuidanceBackend(tokenizer, n_vocab=len(tokenizer))


def outlines(tokenizer):
    from sglang.srt.constrained.outlines_backend import OutlinesGrammarBackend

    return OutlinesGrammarBackend(tokenizer, None)


@pytest.mark.parametrize("backend", [xgrammar, llguidance, outlines])
def test_a_chain_gets_the_masks_of_its_tokens_and_leaves_the_grammar_alone(tokenizer, backend):
    compiled = backend(tokenizer).dispatch_regex("[0-4]{3}[5-9]{2}")
    (think_end,) = tokenizer.encode(";")

    def grammar_after(tokens, thinks):
        grammar = ReasonerGrammarObject(compiled.copy(), [think_end]) if thinks else compiled.copy()
        grammar.maybe_init_reasoning(thinks)
        for token in tokens:
            grammar.accept_token(token)
        return grammar

    for done, drafts, allowed in [
        ("1", "23", 2),
        ("1", "2x3", 1),
        ("123", "56<|im_end|>7", 2),
        ("So", " so;12x", 4),
        ("So;1", "", 0),
    ]:
        thinks, done, drafts = "So" in done, tokenizer.encode(done), tokenizer.encode(drafts)
        grammar = grammar_after(done, thinks)
        masks, wanted, again = (
            grammar.allocate_vocab_mask(len(tokenizer), len(drafts) + 1, "cpu") for _ in range(3)
        )
        fill_masks(grammar, drafts, masks)
        for row in range(allowed + 1):
            grammar_after(done + drafts[:row], thinks).fill_vocab_mask(wanted, row)
        assert torch.equal(masks[: allowed + 1], wanted[: allowed + 1])
        fill_masks(grammar, drafts, again)
        assert torch.equal(again, masks)
