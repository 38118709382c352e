"""What happens when things go wrong, tried with real processes. See docs/failures.md."""
