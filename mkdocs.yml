site_name: bridge
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - migration.md
  - translating.md
  - translating-pytorch.md
  - concepts.md
  - porting.md
  - verification.md
  - training.md
  - pytorch.md
  - wrapping.md
  - checkpoints.md
  - storage.md
  - devices.md
  - Writing models: [context.md, param.md, struct.md, stateful.md]
  - reference.md
  - backends.md
  - architecture.md
  - benchmarks.md
  - contributing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            inherited_members: true
            filters: ["!^_"]
