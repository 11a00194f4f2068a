"""What the compiler and the runtime share. Nothing here imports xDSL."""
