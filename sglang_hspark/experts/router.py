"""Reads a model's real routing through Transformers. The only file here that needs torch.

Nearly every family hands a module named `...Experts` its hidden states, then the chosen experts.
Listening there gives the choices after any bias, grouping or other rule of the router's.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sglang_hspark.errors import InputError
from sglang_hspark.experts.config import experts_of

WITHOUT_WEIGHTS = "give --overlaps to predict from its config alone"


class Router:
    """Made from the config alone; `route` loads the weights."""

    def __init__(self, name: str) -> None:
        self.name = name = os.path.expanduser(name)
        if name.startswith(("/", ".")) and not os.path.exists(name):  # else taken for a hub name
            raise InputError(f"cannot load the config of {name}: there is no such folder")
        with _loading(f"the config of {name}"):
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if (shape := experts_of(self.config)) is None:
            raise InputError(f"{name} is dense: its config has no experts to choose among")
        self.experts, self.top_k = shape
        with _loading(f"{name} as a causal language model"), torch.device("meta"):
            self._outline = AutoModelForCausalLM.from_config(self.config, trust_remote_code=False)

    def expert_share(self) -> float:
        """The routed experts' share of the weights that one token reads."""
        model = self._outline
        routed = sum(w.numel() for bank in _banks(model) for w in bank.parameters())
        if not routed:
            raise InputError(f"cannot find the experts of {self.name}; give --expert-share")
        table = model.get_input_embeddings().weight
        looked_up = 0 if table is model.get_output_embeddings().weight else table.numel()
        active = routed * self.top_k / self.experts
        return active / (active + model.num_parameters() - routed - looked_up)

    def check_measurable(self) -> None:
        """Before any weight is downloaded."""
        banks = _banks(self._outline)
        if not banks or any(len(signature(bank.forward).parameters) < 3 for bank in banks):
            family = self.config.model_type
            raise InputError(f"cannot read the routing of a {family} model; {WITHOUT_WEIGHTS}")
        needed, memory = self._outline.get_memory_footprint(), psutil.virtual_memory().total
        if needed > memory:
            raise InputError(
                f"{self.name} needs {needed / 1e9:,.0f} GB and this machine has "
                f"{memory / 1e9:,.0f}; {WITHOUT_WEIGHTS}"
            )

    def route(self, passages: Iterable[list[int]], opening: list[int]) -> Iterator[np.ndarray]:
        """For each passage, run by itself after `opening`: int [tokens, layers, top_k]."""
        model = self._load()
        chosen: list[torch.Tensor] = []
        for bank in _banks(model):
            bank.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1]))
        for passage in passages:
            if max(passage) >= model.get_input_embeddings().num_embeddings:
                raise InputError(f"the tokenizer of {self.name} has tokens that the model lacks")
            chosen.clear()
            with torch.inference_mode():
                model.base_model(input_ids=torch.tensor([opening + passage]), use_cache=False)
            layers = [layer.reshape(-1, self.top_k) for layer in chosen]
            yield torch.stack(layers, 1)[len(opening) :].numpy()

    def _load(self) -> Any:
        with _loading(f"the weights of {self.name}", WITHOUT_WEIGHTS):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                experts_implementation="eager",
                output_loading_info=True,
                trust_remote_code=False,
            )
        if missing := report["missing_keys"]:  # Transformers fills them at random
            raise InputError(f"the weights of {self.name} lack {min(missing)}")
        return model


def _banks(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith("Experts")]


@contextmanager
def _loading(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the config's checks and each file format have their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {what} ({cause})" + (remedy and f"; {remedy}")) from error
