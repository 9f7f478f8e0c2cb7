site_name: vllm-spyre-tests
strict: true
theme:
  name: mkdocs
  highlightjs: false  # it would come from another host
exclude_docs: |
  generate/
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - Add the kit to CI: how-to/ci.md
      - See and change what runs: how-to/plan.md
      - Test a new model: how-to/new-model.md
      - Decide whether a model can ship: how-to/qualify.md
      - Try a new vLLM: how-to/new-vllm.md
      - Run on a card: how-to/card.md
      - Test spyre-inference: how-to/spyre-inference.md
      - Test another platform: how-to/platform.md
      - Test deployments: how-to/deployments.md
      - Track down a failure: how-to/failure.md
      - Search for faults: how-to/search.md
      - Add a test: how-to/test.md
      - Add a check: how-to/check.md
      - Add a backend: how-to/backend.md
  - The verdict: verdict.md
  - Reference:
      - reference/commands.md
      - reference/configuration.md
      - reference/tests.md
      - reference/checks.md
      - reference/known-failures.md
      - reference/models.md
      - reference/backends.md
      - reference/reports.md
      - reference/api.md
  - About:
      - What has run: status.md
      - Measurements: measurements.md
      - Working on the kit: development.md
