"""The engine protocol, and what both engines work out on the host: sequences, packing, roles, the mesh and memory."""
