"""The `hspark` command."""
