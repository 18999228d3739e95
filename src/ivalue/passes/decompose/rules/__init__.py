"""The decompositions, by family. Each module registers its rules in `table` when imported."""
