"""A stand-in for CANN's Python package of operators."""
