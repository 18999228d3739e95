"""Pickles and the containers that hold them: reading and writing."""
