#!/bin/sh
# Serves on port 30000: sh examples/sglang_serve.sh [server flags]
exec sglang serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct \
    --speculative-algorithm HYBRID_SPARK "$@"
