# PyPI's torch brings gigabytes of CUDA, and Binder has no GPU.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
