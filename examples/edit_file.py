"""Streams an edit from a running server: python examples/edit_file.py FILE "INSTRUCTION"

This is the stock OpenAI client. It sends the file as a prediction of the answer.
"""

import argparse
import sys
from pathlib import Path

import openai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("instruction")
parser.add_argument("--base-url", default="http://127.0.0.1:30000/v1")
args = parser.parse_args()

source = args.file.read_text(encoding="utf-8-sig")
prompt = f"```\n{source}```\n\n{args.instruction} Write out the whole file."
chunks = openai.OpenAI(base_url=args.base_url, api_key="none").chat.completions.create(
    model="default",
    messages=[{"role": "user", "content": prompt}],
    prediction={"type": "content", "content": source},
    temperature=0,
    max_tokens=len(source) // 2 + 64,  # a token is some four characters
    stream=True,
    stream_options={"include_usage": True},
)
for chunk in chunks:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)
print(flush=True)
counts = chunk.usage.completion_tokens_details  # the last chunk has the usage
print(
    f"{chunk.usage.completion_tokens} tokens. Predicted: "
    f"{counts.accepted_prediction_tokens} accepted, {counts.rejected_prediction_tokens} rejected.",
    file=sys.stderr,
)
