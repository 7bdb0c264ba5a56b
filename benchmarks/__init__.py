"""Speed and memory, beside published peers. Run each as `python -m benchmarks.NAME`, on an idle machine."""
