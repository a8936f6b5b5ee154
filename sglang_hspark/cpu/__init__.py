"""An SGLang platform for machines with no accelerator."""
