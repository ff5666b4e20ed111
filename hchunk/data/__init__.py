"""Sources -> documents -> windows -> batches."""
