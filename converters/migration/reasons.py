"""What jaxrl tells users of both tools, where it works differently."""

from converters.migration.translator import Fixed, off

ENGINE_CHOOSES = "the engine picks its own kernels and micro-batches"
RECOMPUTED = "layers are recomputed when memory demands it"
KV_CACHE = "rollouts always use a KV cache"
NF4_SCALES = "NF4's scales are always quantised too"
REFERENCE = "the reference is the starting policy"
TEMPERATURE = "Log-probs use the sampling temperature, so that they are those of what was sampled."

NO_PACKING = off("rows never see each other, and a batch is counted in rows")
ONLY_NF4 = Fixed(("nf4",), "4 bits are NF4")
PLAIN_SAMPLING = Fixed(("1",), "completions are sampled from the policy as it is")
