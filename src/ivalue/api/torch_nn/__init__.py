"""The parts of `to_torch`, which are imported only once torch is known to be there."""
