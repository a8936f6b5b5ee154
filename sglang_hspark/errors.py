"""The errors that stop a launch or a command."""


class LaunchError(ValueError):
    """Its message is one line: the cause, then the remedy."""

    def __init__(self, cause: object, remedy: str) -> None:
        super().__init__(" ".join(f"sglang-hspark: {cause}; {remedy}.".split()))


class InputError(ValueError):
    """A command's file or option cannot be used. Its message names which, and why."""


class ServerError(RuntimeError):
    """A command's server did not start, or refused a request."""
