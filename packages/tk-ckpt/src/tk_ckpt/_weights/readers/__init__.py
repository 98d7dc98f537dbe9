"""Recognising foreign files, and reading `torch.save` files without running their code."""
