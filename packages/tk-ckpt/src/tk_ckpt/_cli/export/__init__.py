"""`tk-ckpt export`: an entry as one safetensors file, or in the Hugging Face layout."""
