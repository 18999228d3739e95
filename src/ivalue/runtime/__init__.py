"""Run the models that a front end has read, and keep their weights and state.

A front end subclasses `code.ModelCode`, describes its classes and methods with `definitions`, and
builds a tree of `module.ScriptModule`. `linker` gets graphs from it as calls need them, `executor`
and `variants` compile those, and `trees` keeps the attributes of a module ready to run.
"""
