"""Files and frames → batches of a model's inputs, and labels."""
