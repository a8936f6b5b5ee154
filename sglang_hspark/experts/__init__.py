"""The expert model: how many unique experts the tokens of a step touch. No SGLang."""
