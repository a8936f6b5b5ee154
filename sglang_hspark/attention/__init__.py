"""Verification on FlashInfer, over chains whose lengths only the device knows."""
