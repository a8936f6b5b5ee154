"""How a chain's text is split for the parsers, on a vocabulary of whole words."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hspark_patches import parsers
from sglang_hspark.drafters import SMALL_MODEL


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL_MODEL)


def chunks_of(tokenizer, text, sent, incremental):
    serving = SimpleNamespace(tokenizer_manager=SimpleNamespace(tokenizer=tokenizer))
    settings = SimpleNamespace(incremental_streaming_output=incremental)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsers, "get_serving", lambda: settings)
        chunk = {"text": text, "meta_info": {"finish_reason": "stop"}}
        return list(parsers._by_token(serving, chunk, sent))


def test_special_tokens_and_characters_stay_whole(tokenizer):
    chunks = chunks_of(tokenizer, 'Call it<|im_start|>{"a":𓀀 now', 0, incremental=True)
    pieces = ["Call", " it", "<|im_start|>", '{"', "a", '":', "𓀀", " now"]
    assert [chunk["text"] for chunk in chunks] == pieces


@given(st.text(max_size=9), st.text('ab {"}\n中🙂\N{REPLACEMENT CHARACTER}', max_size=40))
def test_the_pieces_make_up_the_text_and_only_the_last_finishes(tokenizer, sent, new):
    pieces = [chunk["text"] for chunk in chunks_of(tokenizer, new, len(sent), incremental=True)]
    assert "".join(pieces) == new
    chunks = chunks_of(tokenizer, sent + new, len(sent), incremental=False)
    so_far = [sent + "".join(pieces[: count + 1]) for count in range(len(pieces))]
    assert [chunk["text"] for chunk in chunks] == so_far
    reasons = [chunk["meta_info"]["finish_reason"] for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["stop"]
