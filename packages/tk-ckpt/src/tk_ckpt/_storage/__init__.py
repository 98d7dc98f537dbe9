"""Where checkpoints are kept. No other module touches their files."""
