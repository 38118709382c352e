# The interpreter in which the tests install the wheel. PyPI's PyTorch brings gigabytes of CUDA
# libraries with it; this one is for the CPU alone, and all of it is 200 MB.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch-cpu=2.10
  - libblas=*=*openblas
  - numpy
  - scikit-learn
  - pip
