name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - types
          - tk-seed
          - tk-dist
          - tk-ckpt
          - tk-optim
          - tk-log
          - tk-data
          - tk-all
          - integration
          - examples
          - simulated-gpus
          - install
          - docs
          - demo
          - hub
          - oldest
          - torch211
          - python314
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.session == 'python314' && '3.14' || '3.11' }}
      - run: |
          "$CONDA/bin/conda" create -y -q -p "$RUNNER_TEMP/minio" --override-channels -c conda-forge minio-server
          sudo ln -s "$RUNNER_TEMP/minio/bin/minio" /usr/local/bin/minio
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
        env:
          PIP_NO_CACHE_DIR: "1" # The runner's disk does not hold torch twice.

  launchers:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: python:3.11-bookworm
      options: --privileged --init # The cluster lives in namespaces of its own.
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: >-
          apt-get update && apt-get install -y --no-install-recommends
          slurmctld slurmd slurm-client munge iproute2 openmpi-bin
      - run: pip install nox
      - run: nox -s launchers
        env:
          PIP_NO_CACHE_DIR: "1"

  workflows:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker://rhysd/actionlint:1.7.7
