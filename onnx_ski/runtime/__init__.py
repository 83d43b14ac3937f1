"""Sessions and devices."""
