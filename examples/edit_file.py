"""Streams an edit from a running server: python examples/edit_file.py FILE "INSTRUCTION"

A client needs to know nothing of HYBRID_SPARK. This is the stock OpenAI one.
"""

import argparse
from pathlib import Path

import openai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", type=Path)
parser.add_argument("instruction")
parser.add_argument("--base-url", default="http://127.0.0.1:30000/v1")
args = parser.parse_args()

source = args.file.read_text(encoding="utf-8")
prompt = f"```\n{source}```\n\n{args.instruction} Write out the whole file."
chunks = openai.OpenAI(base_url=args.base_url, api_key="none").chat.completions.create(
    model="default",
    messages=[{"role": "user", "content": prompt}],
    temperature=0,
    max_tokens=len(source),
    stream=True,
)
for chunk in chunks:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
