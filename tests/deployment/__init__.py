"""Tests of whole jobs as users deploy them: under launchers, across hosts and with tracing."""
