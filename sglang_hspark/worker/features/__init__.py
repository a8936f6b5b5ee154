"""What only some requests ask for: grammars, penalties, logprobs and the like."""
