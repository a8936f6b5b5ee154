"""Fixes to SGLang's own bugs. Long chains bring out some; others would end any server."""
