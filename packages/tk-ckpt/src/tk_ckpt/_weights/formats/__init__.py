"""Weight files that other programs wrote: `torch.save` and safetensors. No code in them runs."""

from tk_ckpt._weights.formats.rebuild import Placeholder
from tk_ckpt._weights.formats.torch_file import read_torch_file

__all__ = ["Placeholder", "read_torch_file"]
