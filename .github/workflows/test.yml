name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Run the README's test command
        shell: bash
        env:
          BIN: ${{ runner.os == 'Windows' && '.venv/Scripts' || '.venv/bin' }}
        run: python3 -m venv .venv && "$BIN/pip" install ".[test]" && "$BIN/python" -m pytest -n 2
