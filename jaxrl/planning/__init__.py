"""What both engines work out on the host: the roles, the mesh, the memory, and how a batch is split."""
