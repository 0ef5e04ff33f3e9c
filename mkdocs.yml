site_name: arrayopt
theme: readthedocs
exclude_docs: /generate.py
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
nav:
  - index.md
  - Tutorials:
      - tutorials/network.md
      - tutorials/estimator.md
      - tutorials/fit.md
  - choosing.md
  - yellowfin.md
  - options.md
  - constraints.md
  - checkpoints.md
  - minimize.md
  - solvers.md
  - scikit-learn.md
  - torch-and-jax.md
  - gpu.md
  - platforms.md
  - beyond-dense.md
  - writing-a-rule.md
  - migration.md
  - rules.md
  - reference.md
  - performance.md
  - architecture.md
  - changelog.md
