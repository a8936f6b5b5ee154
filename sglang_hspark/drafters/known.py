"""The drafters that we know."""

import re
from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KNOWN = {
    SMALL_MODEL: str(Path(__file__).parent / "smollm2-135m-instruct"),
    "Qwen/Qwen3-4B": "deepseek-ai/dspark_qwen3_4b_block7",
    "Qwen/Qwen3-8B": "deepseek-ai/dspark_qwen3_8b_block7",
    "Qwen/Qwen3-14B": "deepseek-ai/dspark_qwen3_14b_block7",
}
# The words that name a quantised build, as in Qwen3-8B-GPTQ-Int4 or Qwen3-8B-quantized.w4a16.
_QUANTISATION = (
    r"awq|gptq|marlin|bnb|autoround|smoothquant|quanti[sz]ed|dynamic|static|block|e4m3|kv"
    r"|(nv|mx)?fp[48](a16)?|int[48]|nf4|[48]-?bits?|w[48]a(4|8|16|fp8)|g\d+|\d+g"
)
NO_DRAFTER = "none"
ANOTHER = (
    "pass --speculative-draft-model-path with a drafter that was trained for the model, "
    f"or with {NO_DRAFTER} for the lookup alone"
)


def known_drafter(model: str) -> str | None:
    """For a hub name, a folder named after the model, or a snapshot in the hub's cache. A quantised
    build has the same drafter, whoever made it. Any other word after the name means other weights,
    as in Qwen3-4B-Base."""
    path = Path(model.lower())
    cached = [part.rpartition("--")[2] for part in path.parts if part.startswith("models--")]
    for name, drafter in KNOWN.items():
        build = rf"{re.escape(Path(name).name.lower())}([-_.]({_QUANTISATION}))*"
        if any(re.fullmatch(build, repo) for repo in (path.name, *cached)):
            return drafter
    return None
