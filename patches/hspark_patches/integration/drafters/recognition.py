"""Says of which kind a drafter is, and whether a model carries an MTP head."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.environ import envs
from transformers.utils import cached_file

from sglang_hspark.drafters.known import ANOTHER
from sglang_hspark.errors import LaunchError

# By the architecture under which SGLang loads it as a drafter. The first that matches counts.
ARCHITECTURES = {
    "dspark": "dspark",
    "dflash": "dflash|lilicorr|glimmerassistant",
    "eagle3": "eagle3",
    "eagle": "eagle",
    "mtp": "mtp|nextn|gemma4.*assistant",
}
HEAD_SIZES = "num_nextn_predict_layers", "mtp_num_hidden_layers"  # fields of a model's config


def draft_config(server_args: Any) -> ModelConfig:
    """As SGLang will load it. With no path, that is the model's own checkpoint."""
    cfg = resolving_view(server_args)
    path, revision = cfg.speculative_draft_model_path, cfg.speculative_draft_model_revision
    try:
        with envs.SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN.override(True):
            return ModelConfig.from_server_args(server_args, path, revision, is_draft_model=True)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise LaunchError(f"cannot read the drafter {path} ({cause})", ANOTHER) from error


def kind_of(server_args: Any) -> str:
    """Of the drafter that the launch names."""
    config = draft_config(server_args)
    if kind := _kind_by_config(config.hf_config):
        return kind
    raise LaunchError(
        f"{config.model_path} is a {config.hf_config.architectures[0]}, which is none of DSpark, "
        "DFlash, EAGLE, EAGLE-3 or an MTP head",
        ANOTHER,
    )


def _kind_by_config(config: Any) -> str | None:
    if getattr(config, "markov_rank", 0) or getattr(config, "dspark_block_size", 0):
        return "dspark"
    name = config.architectures[0]
    return next(
        (kind for kind, words in ARCHITECTURES.items() if re.search(words, name, re.I)), None
    )


def carries_mtp_head(server_args: Any) -> bool:
    """Many builds drop the head's weights and keep its size in the config, so they are asked."""
    text = model_config_of(server_args).hf_text_config
    declared = any(getattr(text, field, 0) for field in HEAD_SIZES)
    names = _weight_names(resolving_view(server_args))
    of_head = re.compile(rf"mtp|nextn|(^|model\.)layers\.{text.num_hidden_layers}\.")
    if not (declared if names is None else any(map(of_head.search, names))):
        return False
    name = draft_config(server_args).hf_config.architectures[0]
    return bool(re.search(ARCHITECTURES["mtp"], name, re.I))


def _weight_names(cfg: Any) -> list[str] | None:
    """None if they cannot be had without fetching the weights."""
    if (single := Path(cfg.model_path, "model.safetensors")).is_file():
        with safe_open(single, "pt") as file:
            return list(file.keys())
    try:
        index = cached_file(
            cfg.model_path,
            "model.safetensors.index.json",
            revision=cfg.revision,
            cache_dir=cfg.download_dir,
        )
    except OSError:
        return None
    return list(json.loads(Path(index).read_bytes())["weight_map"]) if index else None
