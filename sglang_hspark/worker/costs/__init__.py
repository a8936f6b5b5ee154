"""Gives the policy its cost curve: timed at start-up, cached, and refined while serving."""
