import json
import os

import pytest

from support.cards import on_card
from support.launching import launcher


@pytest.fixture
def resolve_configs(tmp_path_factory):
    """Resolves a launch on a card, of a model and a drafter that are given as configs."""

    def folder(config):
        if not isinstance(config, dict):
            return config
        path = tmp_path_factory.mktemp("model")
        (path / "config.json").write_text(json.dumps(config))
        return path

    def resolve(card, model, drafter, flags, variables=None, **options):
        with on_card(card):
            os.environ.update(variables or {})
            return launcher(folder(model), folder(drafter))("--device", "cuda", *flags, **options)

    return resolve
