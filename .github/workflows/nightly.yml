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
        job:
          - nightly-default
          - nightly-bank
          - nightly-blind
          - nightly-sendnn
          - nightly-spyre-inference
          - nightly-vllm-cpu
          - nightly-platforms
          - nightly-vllm-current
          - nightly-vllm-current-bfloat16
          - nightly-vllm-current-float16
          - nightly-vllm-current-float32
    uses: ./.github/workflows/cpu.yml
    with:
      job: ${{ matrix.job }}
      minutes: 350
