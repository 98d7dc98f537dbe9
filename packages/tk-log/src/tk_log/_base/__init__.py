"""Files, values, secrets and collectives, which the rest of the package builds on."""
