"""What torch's modules and optimizers, ZeRO and torchmetrics need beyond their state dicts."""
