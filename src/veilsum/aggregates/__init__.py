"""The aggregates: exact integer sums of bounded sensitivity, each declared beside the code that enforces its bound."""
