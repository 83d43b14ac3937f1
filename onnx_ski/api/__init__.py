"""The public functions, one for each command: open the arguments, call the stages, write."""
