site_name: jaxlc
site_description: Learning to control linear jump-diffusions with convex costs, in JAX
theme:
  name: material
  font: false
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            members_order: source
markdown_extensions:
  - pymdownx.superfences
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - mathematics.md
  - systems.md
  - costs.md
  - planning.md
  - neural.md
  - certificate.md
  - learners.md
  - identification.md
  - theory.md
  - studies.md
  - scaling.md
  - backend.md
  - performance.md
  - architecture.md
  - api.md
