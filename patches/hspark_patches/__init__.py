"""Hooks into SGLang, one concern a file. No installed file is edited.

Each patch lists its `HOOKS`, says why it exists, and what change in SGLang would retire it.
`plugin` is where SGLang comes in, and `install` says which patches go into which processes.
"""
