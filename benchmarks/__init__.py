"""Speed and memory, against the alternatives. docs/performance.md has the method and the figures."""
