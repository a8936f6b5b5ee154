"""The models that propose a block of tokens. The prompt lookup is not one: it is in the policy.

Each kind of drafter is a module here whose `load` takes a `Launch` and gives a `Drafter`.
The module of the same name in `hspark_patches.integration.drafters` prepares its launch.
"""
