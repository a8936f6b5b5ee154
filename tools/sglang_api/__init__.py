"""Keeps `patches/sglang-api.ini`, the list of all that we touch in SGLang, true."""
