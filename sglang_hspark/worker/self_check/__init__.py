"""Checks at start-up that a decode step is right on this model, card and set of libraries."""
