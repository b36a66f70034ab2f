site_name: ultrajax
site_dir: build/site
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_"]

nav:
  - Your first model: index.md
  - How to:
      - Pre-train: pretrain.md
      - Tune on conversations: chat.md
      - Tune with adapters: lora.md
      - Align and distil: tasks.md
      - Scale out: scaling.md
      - Fit a large model: memory.md
      - Train in float8: float8.md
      - Reach a loss sooner: recipe.md
      - Choose hardware: planning.md
      - Sweep and compare: sweeps.md
      - Train in stages: stages.md
      - Generate and evaluate: inference.md
      - Import and export: huggingface.md
      - Train from Python: python.md
      - Add a mixer or a kernel: extending.md
      - Use Colab: colab.md
      - Use Cloud TPU: tpu.md
      - Use many machines: hosts.md
  - Troubleshooting: troubleshooting.md
  - Reference:
      - Configuration: configuration.md
      - Keys: keys.md
      - Python: api.md
      - Data: data.md
      - Corpora: corpora.md
      - Cellular automata: universality.md
      - Models: models.md
      - Experts and routing: routing.md
      - Dragon's options: options.md
      - Training methods: methods.md
      - Runs: runs.md
      - Reliability: reliability.md
      - Performance: performance.md
      - burn_dragon and ULTRATHINK: compatibility.md
  - Kernels:
      - The library: kernels.md
      - Attention: kernels/attention.md
      - Mamba-1's scan: kernels/selective_scan.md
      - Mamba-2 and -3: kernels/ssd.md
      - Gated DeltaNet: kernels/gated_delta.md
      - Dragon: kernels/dragon.md
