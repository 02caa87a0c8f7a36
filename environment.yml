# conda env create -f environment.yml && conda activate opkit && opkit lab
name: opkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11  # or later. Binder reads only an exact version, and otherwise starts from 3.10
  - numpy>=2.1.2
  - ml_dtypes>=0.5
  - onnx=1.20
  - platformdirs>=4
  - jupyterlab>=4.2
  - matplotlib>=3.9
  - ipywidgets>=8.1
  - nbval>=0.11
  - pytest>=8.2
  - pytest-xdist>=3.8
  - hypothesis>=6.100
  # CuPy has no macOS build: delete its line there. No lesson needs it or a GPU.
  - cupy>=14
  - pip
  - pip:
      # opkit itself, and with it the C++ compiler (ziglang), which comes from pip.
      - .
