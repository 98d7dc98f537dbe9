"""Moving batches to a device, and reading ahead in a thread."""
