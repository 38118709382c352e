# ROCm's runtime and compiler, for test_rocm.py. They take 450 MB. The package has no HIP headers.
channels: [conda-forge]
dependencies:
  - hip-runtime-amd=6.3.3
