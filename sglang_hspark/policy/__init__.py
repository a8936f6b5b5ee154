"""Which tokens to verify. Torch and numpy only: nothing here knows SGLang."""
