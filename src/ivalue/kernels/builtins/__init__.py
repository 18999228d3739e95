"""TorchScript's built-ins on numbers, strings, containers and objects."""
