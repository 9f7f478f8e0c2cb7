name: CPU job

on:
  workflow_call:
    inputs:
      job:
        description: A job of .ci/run
        type: string
        required: true
      minutes:
        type: number
        default: 45

permissions:
  contents: read

jobs:
  run:
    name: ${{ inputs.job }}
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ inputs.minutes }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          version: 0.13.15
          enable-cache: false
      - uses: mamba-org/setup-micromamba@v3
        if: contains(inputs.job, 'vllm-current')
        with:
          init-shell: none
      - name: Make room for a stack, which takes up to 11 GB
        if: inputs.job != 'lint'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/cache@v5
        if: inputs.job != 'lint'
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ inputs.job }}-${{ hashFiles('vllm_spyre_tests/_config/defaults.toml') }}
      - run: .ci/run "$JOB"
        env:
          JOB: ${{ inputs.job }}
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-${{ inputs.job }}
          path: report
          if-no-files-found: ignore
