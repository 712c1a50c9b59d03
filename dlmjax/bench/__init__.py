"""The standard workloads behind `dlmjax bench` and benchmarks/. docs/performance.md defines them."""
