# The UCX that bench/run compares with. Debian's release is several years older.
channels: [conda-forge]
dependencies:
  - ucx=1.22
