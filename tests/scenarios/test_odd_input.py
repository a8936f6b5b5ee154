"""Prompts and drafts at the edges of what a server can be given."""

from functools import partial

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import interpreter_builder

from hspark_kernels import lookup
from hspark_patches.cpu.recording import strided_tensors
from scenarios.pair import spans
from sglang_hspark.server import ServerError
from support.answers import ask, generate
from support.copier import prompt_for
from support.kernels import history_of
from support.tiny import VOCAB

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("odd", [-1, VOCAB, 2**31 + 5])
def test_an_id_outside_the_vocabulary_gets_a_400(pair, reference, odd):
    ids = reference.encode(prompt_for(""))
    with pytest.raises(ServerError, match=f"400.*input_ids holds {odd}"):
        ask(pair.hybrid, generate([*ids[:100], odd, *ids[100:]], 200))
    pair.same(generate(ids, 200))


@pytest.fixture
def plant(pair):
    yield (pair.hybrid.folder / "plant").write_text
    (pair.hybrid.folder / "plant").unlink()


@pytest.mark.parametrize("odd", [-7, VOCAB])
def test_a_placeholder_in_the_history_is_never_drafted(pair, plant, odd):
    """An image's placeholders reach the policy so, though this model takes no image."""
    plant(f"policy._write(int(pool_indices[0]), 150, torch.tensor([{odd}]).numpy())")
    (answer,), steps = pair.same(generate(prompt_for(""), 250))
    assert all(-1 <= token < VOCAB for step in steps for token in step["offered"])
    assert 151 in dict(spans(steps, answer.info["id"])).values()  # the copy broke off there


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_confidences_that_are_no_chances_change_no_token(pair, plant, value):
    plant(f"confidence.fill_(float('{value}'))")
    requests = [generate(prompt_for("a~c 123 " * 5, seed), 250) for seed in range(3)]
    _, steps = pair.same(*requests)
    assert all(-1 <= token < VOCAB for step in steps for token in step["offered"])
    plant("0")
    (after,), _ = pair.same(generate(prompt_for(""), 250))
    assert after.info["spec_accept_length"] > 24  # nothing was learned from them


def test_a_prompt_of_one_token_and_one_of_the_same_token_throughout(pair):
    answers, steps = pair.same(generate([70], 400), generate([70] * 700, 300))
    for answer in answers:
        assert max(b - a for a, b in spans(steps, answer.info["id"])) > 100


class Elements(TorchDispatchMode):
    """Counts the elements that operators write."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.count += sum(tensor.numel() for tensor in strided_tensors(result))
        return result


def search(function, kind, length):
    torch.manual_seed(0)
    text = torch.randint({"one token": 1, "few tokens": 4, "many tokens": 50_000}[kind], (length,))
    history, rows = history_of([text.tolist()])
    return partial(function, history, rows, text[None, :7], 255, length, lookup.Search())


def twins_work(kind, length, monkeypatch):
    run = search(lookup.lookup_torch, kind, length)
    with monkeypatch.context() as patch, Elements() as elements:
        patch.setattr(lookup, "_lookup", lookup.candidates_of)  # an operator hides its insides
        run()
    return elements.count


def kernels_work(kind, length, monkeypatch):
    load, sizes = interpreter_builder.create_masked_load, []

    def counted(pointers, *args):
        sizes.append(pointers.data.size)
        return load(pointers, *args)

    with monkeypatch.context() as patch:
        patch.setattr(interpreter_builder, "create_masked_load", counted)
        patch.setattr(lookup, "PROGRAMS", 4)  # the interpreter is slow to start one
        search(lookup.lookup_triton, kind, length)()
    return sum(sizes)


@pytest.mark.parametrize("kind", ["one token", "few tokens", "many tokens"])
@pytest.mark.parametrize(
    ("work", "lengths"),
    [(twins_work, (1024, 12_500, 100_000, 131_072)), (kernels_work, (256, 1024, 3072))],
)
def test_lookups_work_grows_no_faster_than_the_history(kind, work, lengths, monkeypatch):
    counts = [work(kind, length, monkeypatch) for length in lengths]
    first, *later = numpy.diff(counts) / numpy.diff(lengths)  # the work of one more token
    assert all(0 < slope < 1.1 * first for slope in later)
