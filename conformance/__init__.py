"""Runs other projects' test suites with and without cacheguard, and compares the outcomes."""
