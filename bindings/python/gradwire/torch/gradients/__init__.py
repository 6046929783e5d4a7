"""The hooks on parameters, and a gradient's way from the backward pass to its update."""
