"""The rules that give the dtypes and sizes of an operator's results, by family.

A rule says what holds if the call returns; it does not check the call. What it says holds for
all values of the symbols, 0 and 1 among them. The default dtype is float32, and autocast is off.
"""
