"""What a Hugging Face config says of a model's experts. Each family has its own names."""

from typing import Any

EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)


def experts_of(config: Any) -> tuple[int, int] | None:
    """(routed experts a layer, top-k), or None if every token runs the same weights."""
    text = config.get_text_config()
    text = getattr(text, "ffn_config", text)  # DBRX
    experts, top_k = _first(text, EXPERTS), _first(text, TOP_K)
    return (experts, top_k) if 0 < top_k < experts else None


def _first(config: Any, names: tuple[str, ...]) -> int:
    for name in names:
        if value := getattr(config, name, None):
            return max(value) if isinstance(value, list) else value  # Hunyuan has one a layer
    return 0
