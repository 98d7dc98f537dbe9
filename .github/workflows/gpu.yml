name: GPU

# No pull request starts this: a fork's code must never reach a self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu

jobs:
  gpu:
    runs-on: [self-hosted, linux, cuda, multi-gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s gpu
        env:
          TK_REQUIRE_GPUS: "3" # Fewer fail the job. Two ranks would hide faults of order.
