"""The policy without a model: traces, their replay, and the fit of a calibration."""
