# A release of libfabric 2 for the tests. Debian's is 1.17.
channels: [conda-forge]
dependencies:
  - libfabric=2.6
