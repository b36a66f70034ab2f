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
  - Tutorial:
      - Your first model: index.md
  - How to:
      - Pre-train: pretrain.md
      - Tune: tune.md
      - Align or distil: align.md
      - Scale out: scale.md
      - Add a mixer: extending.md
  - More guides:
      - Generate and evaluate: inference.md
      - Import and export: huggingface.md
      - Fit a large model: memory.md
      - Train in float8: float8.md
      - Reach a loss sooner: recipe.md
      - Choose hardware: planning.md
      - Sweep and compare: sweeps.md
      - Train in stages: stages.md
      - Train from Python: python.md
      - Use Colab: colab.md
      - Use Cloud TPU: tpu.md
  - Troubleshooting:
      - By symptom: troubleshooting.md
  - Reference:
      - Configuration: configuration.md
      - Keys: keys.md
      - Python: api.md
      - Data: data.md
      - Corpora: corpora.md
      - Conversations: chat.md
      - Cellular automata: universality.md
      - Models: models.md
      - Experts and routing: routing.md
      - Dragon's options: options.md
      - LoRA: lora.md
      - Tasks: tasks.md
      - Training methods: methods.md
      - Runs: runs.md
      - Reliability: reliability.md
      - Parallelism: scaling.md
      - Processes and buckets: hosts.md
      - Performance: performance.md
      - burn_dragon and ULTRATHINK: compatibility.md
      - Working on ultrajax: development.md
  - Kernels:
      - The library: kernels.md
      - Attention: kernels/attention.md
      - Mamba-1's scan: kernels/selective_scan.md
      - Mamba-2 and -3: kernels/ssd.md
      - Gated DeltaNet: kernels/gated_delta.md
      - Dragon: kernels/dragon.md
