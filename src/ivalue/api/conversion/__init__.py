"""The steps of `ivalue.convert`."""
