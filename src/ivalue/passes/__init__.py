"""Analyses and rewrites of graphs and programs. None of them knows a back end."""
