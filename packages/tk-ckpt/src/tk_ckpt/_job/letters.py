from tk_ckpt._job.messages import Sections

__all__ = ["Sections"]
