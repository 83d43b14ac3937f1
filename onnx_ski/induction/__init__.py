"""Finds weighted rules in a model and data: those that put it right, and those that imitate it."""
