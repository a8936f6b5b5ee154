import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_hspark.prediction import prediction_ids, prediction_usage

texts = st.lists(st.integers(0, 3), max_size=30)


def counts(prediction, output):
    return tuple(prediction_usage(prediction, output).values())


@pytest.mark.parametrize(
    ("prediction", "wanted"),
    [
        ([], (0, 0)),
        ([3, 4], (2, 0)),
        ([4, 3], (0, 2)),
        ([0, 1, 2, 3, 99, 5, 6, 7, 8, 9], (9, 1)),
        ([0, 1, 2, 99, 4, 5, 6, 99], (0, 8)),
        ([*range(10)] * 2, (10, 10)),
    ],
)
def test_accepted_tokens_are_those_in_phrases_of_the_output(prediction, wanted):
    assert counts(prediction, [*range(10)]) == wanted


@given(texts, texts, texts)
def test_a_prediction_that_the_output_holds_is_accepted_whole(before, prediction, after):
    assert counts(prediction, before + prediction + after) == (len(prediction), 0)
    accepted, rejected = counts(prediction, after)
    assert 0 <= accepted <= len(after)
    assert 0 <= rejected == len(prediction) - accepted


def test_a_server_with_no_tokenizer_takes_ids_alone():
    assert prediction_ids([1, 2], None, 3) == [1, 2]
    with pytest.raises(ValueError, match="no tokenizer"):
        prediction_ids("text", None, 3)
