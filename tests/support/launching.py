"""Resolves a command line as a launch would, and loads no model."""

import json
import shutil

import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

load_plugins()


def launcher(model, drafter):
    def launch(*flags, model=model, drafter=drafter, algorithm="HYBRID_SPARK"):
        flags += ("--model-path", model, "--speculative-algorithm", algorithm)
        flags += ("--speculative-draft-model-path", drafter) if drafter else ()
        args = prepare_server_args(list(map(str, flags)))
        args.resolve_once()
        return args

    return launch


def refusal(launch, *flags, **options):
    with pytest.raises(SystemExit) as stop:
        launch(*flags, **options)
    assert "\n" not in stop.value.code
    return stop.value.code


def changed(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder
