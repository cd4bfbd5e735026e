site_name: mgekit
site_description: Read, write, edit, run and convert MegEngine models, without MegEngine
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
hooks:
  - scripts/reference.py
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/checkpoint-to-onnx.md
      - tutorials/debug-a-mismatch.md
      - tutorials/dynamic-shapes.md
      - tutorials/quantize.md
      - tutorials/fine-tune.md
  - How-to guides:
      - Load:
          - how-to/trace-source.md
          - how-to/traced-modules.md
          - how-to/onnx-import.md
          - how-to/checkpoints.md
          - how-to/load-data.md
          - how-to/dump-from-megengine.md
          - how-to/migrate-from-megengine.md
      - Run:
          - how-to/sessions.md
          - how-to/gpu.md
          - how-to/images.md
          - how-to/evaluate.md
          - how-to/input-shapes.md
          - how-to/lite-programs.md
      - Convert:
          - how-to/convert.md
          - how-to/onnx-export.md
          - how-to/tflite.md
          - how-to/pytorch.md
          - how-to/optimize-and-quantize.md
          - how-to/compare-models.md
      - Change:
          - how-to/train.md
          - how-to/edit-graphs.md
          - how-to/control-flow.md
          - how-to/custom-operators.md
  - Reference:
      - reference/commands.md
      - reference/python-api.md
      - reference/errors.md
      - reference/glossary.md
      - reference/operators.md
      - reference/onnx-operators.md
      - reference/target-operators.md
      - reference/quantized-models.md
      - reference/megengine-api.md
      - reference/megengine-cpp-names.md
      - reference/megengine-bugs.md
      - reference/file-format.md
      - reference/safety.md
      - reference/performance.md
      - architecture.md
      - Modules:
          - reference/mgekit.md
          - reference/mgekit.ops.md
          - reference/mgekit.extend.md
          - reference/mgekit.lite.md
          - reference/mgekit.params.md
