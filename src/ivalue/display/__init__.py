"""How results are spelled for people: sizes as text, and trees as HTML."""
