"""One file for each kind of head: how it is decoded, trained, measured and guarded."""
