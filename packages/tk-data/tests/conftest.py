"""Having this file makes pytest put its folder, with `data_helpers`, on the path."""
