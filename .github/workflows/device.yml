name: On device

# No push starts this. A label runs the commit that was at the head when the label was added, and
# only for a branch of this repository. Add the label again to run a later commit.
on:
  workflow_dispatch:
    inputs:
      markers:
        description: pytest marker expression
        default: spyre
  pull_request:
    types: [labeled]

permissions:
  contents: read

jobs:
  spyre:
    if: >-
      github.event_name == 'workflow_dispatch' ||
      (github.event.label.name == 'run-on-spyre' &&
      github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, spyre]
    timeout-minutes: 360
    env:
      FLEX_COMPUTE: SENTIENT
      FLEX_DEVICE: PF
      MARKERS: ${{ inputs.markers || 'spyre' }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha || github.sha }}
          persist-credentials: false
      - name: Install the kit beside the runner's plugin
        run: |
          python3 -m venv --system-site-packages "$RUNNER_TEMP/kit"
          "$RUNNER_TEMP/kit/bin/pip" install ".[pooling]"
          echo "$RUNNER_TEMP/kit/bin" >> "$GITHUB_PATH"
      - run: vllm-spyre-tests doctor --backend sendnn
        continue-on-error: true
      - run: vllm-spyre-tests check --backend sendnn --report report --junitxml=report/junit.xml -m "$MARKERS"
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-spyre
          path: report
