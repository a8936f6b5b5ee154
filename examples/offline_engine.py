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
    messages = [{"role": "user", "content": f"Repeat this text exactly, word for word:\n\n{TEXT}"}]
    tokenizer = engine.tokenizer_manager.tokenizer
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    reply = engine.generate(prompt, {"temperature": 0})
    print(reply["text"])
    print("tokens by source:", reply["meta_info"]["hspark_sources"])
    engine.shutdown()
