# conda env create -f environment.yml && conda activate red
name: red
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      # pyproject.toml lists the dependencies; conda-forge has no grad-cam and no working nbdev 2.
      - -e .[dev]
