"""The served model, as the decode step sees it: it verifies a tier of rows."""
