# What it takes to build against the client. The versions are those of Yonder's own environment.yml.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-64=16.2
  - pkg-config=0.29.2
  - cmake=4.4
  - ninja=1.13
  # Bazel builds the client from its sources, and uses no package of Yonder's.
  - bazel=7.7.1
  - mold=2.40.4
  - libgrpc=1.78.1
  - libprotobuf=6.33.5
  - libabseil=20260107.1
  - dlpack=1.3
  - gtest=1.18
  - prometheus-cpp=1.3.0
