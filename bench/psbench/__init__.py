"""Measures pslite beside its baselines. cases.py says what; bench/run is the command."""
