"""`make gpu-report`. docs/gpu-report.md says what it measures, and how to add a job."""
