"""HYBRID_SPARK in SGLang's offline engine: python examples/offline_engine.py"""

import sglang

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, wound the clockwork and "
    "wrote the wind and the passing ships into his log before the first stars came out."
)

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path="HuggingFaceTB/SmolLM2-135M-Instruct", speculative_algorithm="HYBRID_SPARK"
    )
    prompt = f"Original: {TEXT}\nExact copy: The lighthouse"
    reply = engine.generate(prompt, {"temperature": 0, "stop": "\n"})
    print(reply["text"])
    print("tokens by source:", reply["meta_info"]["hspark_sources"])
    engine.shutdown()
