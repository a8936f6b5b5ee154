#!/bin/sh
# Serves on port 30000: sh examples/launch_server.sh [server flags]
exec python -m sglang.launch_server --model-path HuggingFaceTB/SmolLM2-135M-Instruct \
    --speculative-algorithm HYBRID_SPARK "$@"
