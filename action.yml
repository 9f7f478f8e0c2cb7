name: vllm-spyre-tests
description: Check the installed vLLM hardware plugin against Hugging Face, token by token

inputs:
  python:
    description: The interpreter that has the plugin. The default is that of .venv, or else python3
    default: ""
  arguments:
    description: For `vllm-spyre-tests check`, quoted as in a shell
    default: ""
  report:
    description: The name of the report's folder and of its artifact, with no slash
    default: vllm-spyre-tests-report

runs:
  using: composite
  steps:
    - name: Install the kit beside the plugin
      id: install
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        if [ -z "$PYTHON" ]; then
          PYTHON=python3
          [ ! -x .venv/bin/python ] || PYTHON=$PWD/.venv/bin/python
        fi
        PYTHON=$("$PYTHON" -c 'import sys; print(sys.executable)')
        "$PYTHON" "$GITHUB_ACTION_PATH/install.py"
        echo "python=$PYTHON" >>"$GITHUB_OUTPUT"
        software='from vllm_spyre_tests._reference.client import software; print(software())'
        digest=$({ "$PYTHON" -P -c "$software" && echo "$ARGUMENTS"; } | sha256sum | cut -c 1-16)
        echo "digest=$digest" >>"$GITHUB_OUTPUT"
    # It is saved only under a new key: when the models or the reference's answers may be others.
    - uses: actions/cache@v5
      with:
        path: |
          ~/.cache/huggingface/hub
          ~/.cache/vllm-spyre-tests
        key: vllm-spyre-tests-${{ inputs.report }}-${{ steps.install.outputs.digest }}-${{ hashFiles('vllm-spyre-tests.toml', 'pyproject.toml') }}
        restore-keys: vllm-spyre-tests-${{ inputs.report }}-
    - name: Check
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        ARGUMENTS: ${{ inputs.arguments }}
        REPORT: ${{ inputs.report }}
      run: |
        # xargs reads quotes as a shell does, and runs nothing that is in them.
        xargs --no-run-if-empty printf '%s\0' <<<"$ARGUMENTS" >"$RUNNER_TEMP/arguments"
        mapfile -d '' arguments <"$RUNNER_TEMP/arguments"
        "$PYTHON" -P -m vllm_spyre_tests check --report "$REPORT" "${arguments[@]}"
    - uses: actions/upload-artifact@v7
      if: always()
      with:
        name: ${{ inputs.report }}
        path: ${{ inputs.report }}
        if-no-files-found: ignore
