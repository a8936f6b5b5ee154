"""Reads a model's real routing through Transformers. The only file here that needs torch.

Nearly every family hands a module named `...Experts` its hidden states, then the chosen experts.
Listening there gives the choices after any bias, grouping or other rule of the router's.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from sglang_hspark.errors import InputError
from sglang_hspark.experts.config import experts_of

ROUTED = re.compile("(?<!Shared)Experts$")  # the class of a layer's routed experts
CHOICES = {"top_k_index", "router_indices"}  # what its second argument is called
WITHOUT_WEIGHTS = "give --overlaps to predict from its config alone"
CONFIG_ONLY = "give --overlaps and --expert-share"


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

    def expert_share(self) -> float:
        """The routed experts' share of the weights that one token reads."""
        model = self._outline
        routed = sum(w.numel() for bank in _banks(model) for w in bank.parameters())
        if not routed:
            raise InputError(f"cannot find the experts of {self.name}; {CONFIG_ONLY}")
        table = model.get_input_embeddings().weight
        looked_up = 0 if table is model.get_output_embeddings().weight else table.numel()
        active = routed * self.top_k / self.experts
        return active / (active + model.num_parameters() - routed - looked_up)

    def check_measurable(self) -> None:
        """Before any weight is downloaded."""
        banks = _banks(self._outline)
        if not banks or not all(
            CHOICES & set(signature(bank.forward).parameters) for bank in banks
        ):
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

    @cached_property
    def _outline(self) -> Any:
        """The model's modules, without their weights."""
        with _loading(f"{self.name} as a causal language model", CONFIG_ONLY), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=False)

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
    return [module for module in model.modules() if ROUTED.search(type(module).__name__)]


@contextmanager
def _loading(what: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, the config's checks and each file format have their own
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load {what} ({cause})" + (remedy and f"; {remedy}")) from error
