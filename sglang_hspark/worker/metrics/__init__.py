"""Counts what each step drafted, verified and accepted."""
