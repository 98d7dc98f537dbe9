"""`Tokens`: a dataset over flat files of token ids."""
