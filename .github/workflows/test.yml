name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.target }}
    strategy:
      fail-fast: false
      matrix:
        # A change gets `make test`. The weekly run gets every part of `make test-all`.
        target: >-
          ${{ fromJSON((github.event_name == 'push' || github.event_name == 'pull_request')
          && '["test"]' || '["test", "test-slow", "test-vllm", "test-versions"]') }}
    runs-on: ubuntu-latest # It has g++ and Chrome.
    timeout-minutes: ${{ matrix.target == 'test' && 40 || 300 }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Keep the compilers' caches in one folder
        run: |
          {
            echo "TRITON_CACHE_DIR=$RUNNER_TEMP/compiled/triton"
            echo "NUMBA_CACHE_DIR=$RUNNER_TEMP/compiled/numba"
            echo "TORCHINDUCTOR_CACHE_DIR=$RUNNER_TEMP/compiled/inductor"
          } >> "$GITHUB_ENV"
          # Inductor compiles for this very CPU, and the runners have several kinds. The month
          # lets go of what no test compiles any more.
          cpu=$(grep -m 1 '^flags' /proc/cpuinfo | sha256sum | cut -c 1-8)
          echo "CACHE_SERIES=$cpu-$(date +%Y-%m)" >> "$GITHUB_ENV"
      - uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/compiled
          key: compiled-${{ matrix.target }}-${{ env.CACHE_SERIES }}-${{ github.sha }}
          restore-keys: compiled-${{ matrix.target }}-${{ env.CACHE_SERIES }}-
      - run: make ${{ matrix.target }}
