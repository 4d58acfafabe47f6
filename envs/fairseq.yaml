# For `engine: fairseq`. Build it with `snakemake fairseq --sdm conda --cores 1`.
# conda takes PyTorch's CUDA build where it sees a GPU driver. On a login node without one, set CONDA_OVERRIDE_CUDA.
channels: [conda-forge]
dependencies:
  - python=3.10
  - fairseq=0.12.3
  - pytorch=2.10.0
  - numpy=2.2.6
  - hydra-core=1.3.7
  - omegaconf=2.3.1
  - sentencepiece=0.2.1
