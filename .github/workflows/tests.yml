name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # tests/releases runs the released commits.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make run ARGS="--dataset digits --clients 3 --rounds 2"
      - run: make lint site
        if: runner.os == 'Linux'
      - run: make test-all

  # Windows has no make, and the tests' harness needs process groups and POSIX signals. So this
  # job follows docs/install.md, and runs the commands themselves.
  windows:
    runs-on: windows-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m venv .venv
      - run: .venv\Scripts\python -m pip install .
      - run: .venv\Scripts\fedloom run --dataset digits --clients 3 --rounds 2 --out runs/first
      - name: Extend the run
        run: .venv\Scripts\fedloom run --dataset digits --clients 3 --rounds 3 --out runs/first
      - run: .venv\Scripts\fedloom evaluate runs/first
      - run: .venv\Scripts\fedloom simulate --dataset digits --rounds 1 --model torchvision/shufflenet_v2_x0_5
