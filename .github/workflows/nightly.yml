name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    strategy:
      fail-fast: false
      matrix:
        job: [nightly-default, nightly-bank, nightly-sendnn, nightly-vllm-cpu, nightly-vllm-current]
    uses: ./.github/workflows/cpu.yml
    with:
      job: ${{ matrix.job }}
      minutes: 350
