"""A frontend program: python examples/frontend.py [--base-url http://127.0.0.1:30000]

It starts a `Runtime` of its own, or with --base-url uses a running server.
"""

import argparse

import sglang as sgl
from sglang.lang.chat_template import get_chat_template

NOTES = [
    "The ferry to the northern islands leaves at noon, and carries mail, timber and bicycles.",
    "Our museum holds brass telescopes, hand-drawn charts and a stuffed albatross named Percy.",
]
ASKS = {"proofread": "Fix any typos in this text:", "title": "Suggest a short title for this text:"}


@sgl.function
def review(s, note):
    s += sgl.system("You are a careful editor.")
    forks = s.fork(len(ASKS))
    for fork, (name, ask) in zip(forks, ASKS.items(), strict=True):
        fork += sgl.user(f"{ask}\n\n{note}")
        fork += sgl.assistant(sgl.gen(name, max_tokens=32, temperature=0))
    return {
        name: (fork[name], fork.get_meta_info(name)["hspark_sources"])
        for fork, name in zip(forks, ASKS, strict=True)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-url")
    if url := parser.parse_args().base_url:
        backend = endpoint = sgl.RuntimeEndpoint(url)
    else:  # it stops when the program ends
        backend = sgl.Runtime(
            model_path="HuggingFaceTB/SmolLM2-135M-Instruct", speculative_algorithm="HYBRID_SPARK"
        )
        endpoint = backend.endpoint
    endpoint.chat_template = get_chat_template("chatml")  # the frontend does not know SmolLM2's
    for state in review.run_batch([{"note": note} for note in NOTES], backend=backend):
        for name, (text, sources) in state.ret_value.items():
            print(f"{name}: {text!r}\n  tokens by source: {sources}")


if __name__ == "__main__":
    main()
