"""The CPU platform, for machines with no accelerator: an SGLang platform plugin, and the hooks
that it needs where SGLang has no seam. They are installed only with it."""
