# From the repository's root: conda env create --file environment.yml
name: stagecast
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      # With a GPU: --editable .[gpu]
      - --editable .
