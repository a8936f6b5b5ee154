"""Lets SGLang's streaming parsers take a chain at once, with the same result."""
