"""What the CPU platform needs of SGLang and has no seam for. Installed only with it."""
