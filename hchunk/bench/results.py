"""Delete this file once report/bench_tables.py imports `Benchmark` from `hchunk.bench.benchmark`."""

from hchunk.bench.benchmark import Benchmark as Benchmark
