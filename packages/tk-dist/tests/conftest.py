"""Makes pytest put this folder on `sys.path`, so that all tests can import `dist_models`."""
