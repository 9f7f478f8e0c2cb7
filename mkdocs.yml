site_name: vllm-spyre-tests
strict: true
theme:
  name: mkdocs
  highlightjs: false  # it would come from another host
  navigation_depth: 3
extra_css: [api.css]
watch: [vllm_spyre_tests]
markdown_extensions:
  - pymdownx.highlight: {use_pygments: false}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_section_style: list
            extensions: [docs/generate/plain_types.py]
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_bases: false
            show_if_no_docstring: true  # a test then finds the missing description
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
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
      - reference/terms.md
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
