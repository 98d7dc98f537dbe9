"""Deciding what each live object gets from a checkpoint. Nothing is read or changed yet."""
