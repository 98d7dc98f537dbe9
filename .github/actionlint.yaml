self-hosted-runner:
  labels: [cuda, multi-gpu]
