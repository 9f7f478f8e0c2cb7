name: On device

# No push starts this. A label runs the commit that was at the head when the label was added, and
# only for a branch of this repository. Add the label again to run a later commit.
on:
  workflow_dispatch:
    inputs:
      markers:
        description: pytest marker expression
        default: spyre
      minutes:
        description: No test starts after so many minutes. The most valuable ones run first
        default: "240"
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
      MARKERS: ${{ inputs.markers || 'spyre' }}
      MINUTES: ${{ inputs.minutes || '240' }}
      PLUGIN_PYTHON: ${{ vars.PLUGIN_PYTHON }}
      SETUP_SCRIPT: /etc/profile.d/ibm-aiu-setup.sh
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          ref: ${{ github.event.pull_request.head.sha || github.sha }}
          persist-credentials: false
      - name: Install the kit beside the runner's plugin
        run: |
          python=${PLUGIN_PYTHON:-$(command -v /opt/vllm/bin/python || command -v python3)}
          "$python" -m venv --clear "$RUNNER_TEMP/kit"
          # --system-site-packages would not reach a plugin that is itself in a virtual environment.
          site=$("$RUNNER_TEMP/kit/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
          "$python" - > "$site/plugin.pth" <<'PYTHON'
          import sys
          for folder in sys.path:
              if folder.endswith("-packages"):
                  print(f"import site; site.addsitedir({folder!r})")
          PYTHON
          "$RUNNER_TEMP/kit/bin/python" install.py --extras pooling
      - name: Check
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          if [ -f "$SETUP_SCRIPT" ]; then
            set +e  # some of its commands fail, and it sets its variables all the same
            # shellcheck source=/dev/null
            source "$SETUP_SCRIPT"
            set -e
            cd "$GITHUB_WORKSPACE"
          fi
          export FLEX_COMPUTE=${FLEX_COMPUTE:-SENTIENT} FLEX_DEVICE=${FLEX_DEVICE:-PF}
          export TORCH_SENDNN_CACHE_ENABLE=1
          export TORCH_SENDNN_CACHE_DIR=${TORCH_SENDNN_CACHE_DIR:-$RUNNER_TOOL_CACHE/torch-sendnn}
          mkdir -p "$TORCH_SENDNN_CACHE_DIR"
          kit=$RUNNER_TEMP/kit/bin/vllm-spyre-tests
          "$kit" doctor --backend sendnn || true
          "$kit" check --backend sendnn --report report --junitxml=report/junit.xml \
            --budget "$MINUTES" -m "$MARKERS"
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-spyre
          path: report
