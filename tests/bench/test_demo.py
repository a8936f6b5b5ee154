"""What `hspark demo` checks before it starts a server, and how it colours a stream."""

from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sglang_hspark.cli import demo
from sglang_hspark.cli.demo_tasks import LONGEST_FILE, Task, own_task, read_source
from sglang_hspark.cli.main import main

FILES = {
    "good.txt": b"a" * 100,
    "picture.png": b"\x89PNG\r\n",
    "zeros.bin": b"a\0b",
    "blank.txt": b" \n",
    "long.txt": b"a" * 500,  # twice this passes the tiny model's context
    "huge.txt": b"a" * (LONGEST_FILE + 1),
}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--file missing.txt", "cannot read missing.txt (No such file"),
        ("--file .", "Is a directory"),
        ("--file picture.png", "picture.png is binary"),
        ("--file zeros.bin", "zeros.bin is binary"),
        ("--file blank.txt", "blank.txt is empty"),
        ("--file long.txt", "the model's context is 1,024"),
        ("--file good.txt --context-length 200", "the model's context is 200"),
        ("--file huge.txt", "over 1,048,576 characters"),
        ("--file good.txt --picture run.png", "end its name in .svg"),
        ("--file good.txt --picture good.txt", "it is an input"),
        ("", "--file and --instruction together"),
    ],
)
def test_bad_input_is_refused_before_a_server_starts(tmp_path, monkeypatch, tiny, options, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(demo, "serve")
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    usual = "demo", "--model-path", str(tiny / "target"), "--instruction", "Fix it."
    with pytest.raises(SystemExit) as stop:
        main([*usual, *options.split()])
    assert cause in stop.value.code


def test_a_file_is_fenced_whole_however_it_was_saved(tmp_path, tiny, reference):
    (tmp_path / "a.md").write_bytes("\ufeffé\r\n```sh\r\nls\r\n```".encode())
    args = Namespace(instruction="Fix it.", model_path=str(tiny / "target"), server_flags=[])
    task = own_task(read_source(tmp_path / "a.md"), args, reference.tokenizer)
    prompt = reference.tokenizer.decode(task.prompt_ids)
    assert "Fix it.\n\n````\né\n```sh\nls\n```\n````\n" in prompt


@pytest.mark.parametrize("incremental", [False, True])
def test_each_character_has_the_colour_of_its_token(reference, capsys, incremental):
    ids, labels = reference.tokenizer.encode("[b]é\x1b:x:"), "tddtccctt"  # é is two tokens
    events = [
        {
            "output_ids": ids[start * incremental : end],
            "meta_info": {"completion_tokens": end, demo.LABELS_KEY: labels[:end]},
        }
        for start, end in [(0, 1), (1, 4), (4, 4), (4, 9)]
    ]
    server = SimpleNamespace(stream=lambda *_, **__: events)
    answer = demo._stream(server, Task("", [0], {}), reference.tokenizer)
    assert answer.ids == ids
    assert capsys.readouterr().out == "[b]é:x:\n\n"
    assert [(answer.text.plain[start:end], style) for start, end, style in answer.text.spans] == [
        (character, demo.STYLES[label])
        for character, label in zip("[b]é:x:", "tddcctt", strict=True)
    ]
