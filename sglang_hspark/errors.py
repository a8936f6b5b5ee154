"""The error that stops a launch."""


class LaunchError(ValueError):
    """Its message is one line: the cause, then the remedy."""

    def __init__(self, cause: object, remedy: str) -> None:
        super().__init__(" ".join(f"sglang-hspark: {cause}; {remedy}.".split()))
