name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install torch's CPU build
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt torch --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
