"""From a graph of ATen ops to the fusions and torch calls that run it."""
