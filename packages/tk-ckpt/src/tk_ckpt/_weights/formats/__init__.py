"""Weight files that other programs wrote: `torch.save` and safetensors. No code in them runs."""
