"""What turns a graph or a program into something that runs."""
