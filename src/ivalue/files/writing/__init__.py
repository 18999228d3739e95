"""Writing files: picklers, the zip and safetensors containers, and safe replacement."""
