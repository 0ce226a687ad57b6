site_name: nnjax
strict: true
theme: readthedocs

nav:
  - index.md
  - operators.md
  - own-cell.md
  - padding.md
  - frameworks.md
  - training.md
  - precision.md
  - quantization.md
  - devices.md
  - export.md
  - integer.md
  - tflite.md
  - nnapi.md
  - kernel.md
  - performance.md
  - api.md
  - development.md
  - architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
