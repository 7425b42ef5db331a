"""`jaxrl doctor`: versions, devices, and a test of the accelerator against the CPU."""
