"""Hooks into SGLang, one concern a file. No installed file is edited.

Each module lists its `HOOKS`, says why it exists, and what change in SGLang would retire it.
"""
