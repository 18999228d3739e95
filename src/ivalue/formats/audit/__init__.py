"""What `verify` looks for beyond the value: dangerous names, code, damage and hidden bytes."""
