site_name: nnjax
strict: true
theme: readthedocs

nav:
  - index.md
  - start.md
  - Research: [operators.md, own-cell.md, decoders.md, padding.md, training.md, frameworks.md]
  - Devices: [devices.md, export.md, c.md, quantize.md, tflite.md, onnx.md, nnapi.md]
  - Reference:
      [api.md, data-files.md, quantization.md, differences.md, vendors.md, kernel.md, gpu.md, performance.md]
  - Changing nnjax: [architecture.md, development.md]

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
