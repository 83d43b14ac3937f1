"""Sessions, devices, batches and data files."""
