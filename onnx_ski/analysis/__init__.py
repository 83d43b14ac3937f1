"""Verify, evaluate, explain, check and report."""
