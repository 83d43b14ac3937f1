"""The host model: load it, find its layers and head, graft, guard, record, eject and save."""
