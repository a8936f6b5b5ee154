"""The SGLang adapter: runs the policy inside the DSpark worker."""
