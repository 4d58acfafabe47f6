name: CI

on:
  push:
    branches: [main]
  pull_request:

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          path: main
      # The tests read fixtures from ../shared, which are not part of this repository (docs/contributing.md).
      - if: vars.REFERENCE_DATA_REPOSITORY == ''
        run: echo "Set the variable REFERENCE_DATA_REPOSITORY." && false
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.REFERENCE_DATA_REPOSITORY }}
          token: ${{ secrets.REFERENCE_DATA_TOKEN || github.token }}
          path: shared
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # As root, for the Slurm cluster that the tests start.
      - run: sudo env "PATH=$PATH" main/.ci/run
