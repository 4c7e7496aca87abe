"""What the speed benchmarks share. docs/internals/performance.md describes the method."""
