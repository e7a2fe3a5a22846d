"""The benchmarks behind `make bench`. Each compares figures from one run; none is a test."""
