"""The parts of `ivalue.verify`: what is allowed, the verdict, and its SARIF form."""
