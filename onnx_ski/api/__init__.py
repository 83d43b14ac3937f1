"""The public functions, one for each command. Only this package composes the stages."""
