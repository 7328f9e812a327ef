# From the repository's root: conda env create --file environment.yml
name: stagecast
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.14
  - pip
  - pip:
      - torch==2.16.0
      # With a GPU: --editable .[gpu]
      - --editable .
