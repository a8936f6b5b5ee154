"""What SGLang needs in order to launch and serve HYBRID_SPARK."""
