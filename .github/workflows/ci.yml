name: CI

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          # scripts/check_install.sh installs from a clone of this clone.
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Put micromamba on the PATH
        uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - name: Make room for torch's CUDA libraries, which two environments install
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
        env:
          # The one from setup-python, and not Ubuntu's.
          PYTHON: python3
