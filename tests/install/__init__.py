"""Tests of pslite as it is installed, and of the promises that its interface makes."""
