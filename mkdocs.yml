# `make site` builds the manual into build/site, and `make serve-site` shows it while you edit.
site_name: fedloom
site_description: Federated learning with PyTorch
site_dir: build/site
strict: true

nav:
  - Getting started:
      - Overview: index.md
      - install.md
      - first-run.md
      - tutorial.md
  - Guides:
      - guides/lan.md
      - guides/study.md
      - guides/own-model.md
      - guides/research.md
      - guides/language-models.md
  - Reference:
      - reference/settings.md
      - reference/python.md
      - reference/glossary.md
      - Running:
          - reference/runs.md
          - reference/reports.md
          - reference/deployment.md
          - reference/simulation.md
      - Data:
          - reference/data.md
          - reference/tables.md
      - Models:
          - reference/training.md
          - reference/table-models.md
          - reference/pretrained.md
          - reference/methods.md
          - reference/evaluation.md
          - reference/predict.md
      - Privacy and security:
          - reference/privacy.md
          - reference/differential-privacy.md
          - reference/security.md
      - Measurements:
          - reference/studies.md
          - reference/performance.md
  - Development:
      - architecture.md
      - Changelog: repository/CHANGELOG.md

not_in_nav: /repository/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - scripts/mkdocs_hooks.py

theme:
  name: material
  font: false # The fonts would come from Google, and the site must work without a network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/tree] # The folders as they install: see the Makefile.
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
