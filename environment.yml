# Everything that builds and runs longship on CPUs, with no root: docs/installing.md.
name: longship
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc >=16
  - cmake >=4.4
  - make
  - pkg-config
  - openmpi >=5
  - hdf5 >=1.14 nompi_*
  - onednn >=3 omp_*
  - yaml
  - jansson
  - xxhash
  - liblzf
  - libutf8proc
  # For `pip install ./prepare`.
  - python >=3.10
  - pip
