"""`jaxrl plan`: a job's counts and its memory on given devices, with no weight loaded."""
