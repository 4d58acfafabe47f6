"""The parts of benchmarks/run.py and benchmarks/curves.py."""
