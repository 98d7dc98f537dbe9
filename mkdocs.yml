site_name: tk
theme:
  name: readthedocs
exclude_docs: |
  requirements.txt
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - getting-started.md
  - porting.md
  - exact-resume.md
  - drill.md
  - recipes.md
  - clusters.md
  - object-storage.md
  - gpus.md
  - pretraining.md
  - fine-tuning.md
  - migration.md
  - comparison.md
  - troubleshooting.md
  - Packages:
      - randomness.md
      - data.md
      - large-data.md
      - files.md
      - parallel.md
      - meshes.md
      - checkpoints.md
      - state.md
      - run-life.md
      - loading-weights.md
      - optimizers.md
      - logging.md
  - Reference:
      - api.md
      - formats.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/parts.md
  - architecture.md
  - contributing.md
