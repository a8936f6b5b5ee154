"""Puts a drafter, a target, the policy and the stages together, and serves with them."""
