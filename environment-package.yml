# What `./dev package` needs beyond the main environment.
channels: [conda-forge, nodefaults]
dependencies:
  - rattler-build=0.63.0
