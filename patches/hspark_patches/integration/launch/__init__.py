"""From the command line to our worker: flags, refusals, and the choice of backends."""
