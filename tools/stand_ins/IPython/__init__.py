"""SGLang imports IPython for its notebooks. Matplotlib then finds it loaded, and reads these."""

version_info = (9, 0, 0)


def get_ipython() -> None:
    """No shell is running."""
