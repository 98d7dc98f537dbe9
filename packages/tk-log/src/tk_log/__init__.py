"""Run folders, meters and logs for PyTorch that stay true through restarts."""
