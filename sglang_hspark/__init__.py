"""Hybrid Spark for SGLang: DSpark and n-gram lookup draft on every step, on one price scale."""
