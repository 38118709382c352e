"""Launching jobs, and looking at them."""
