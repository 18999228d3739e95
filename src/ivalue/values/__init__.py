"""IValue, objects and the class registry; inference, conversion, aliasing, walking."""
