"""The six tk packages under one import."""
