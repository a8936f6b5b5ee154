"""Our own device work in a step: select, sample and commit. It runs eagerly or in graphs."""
